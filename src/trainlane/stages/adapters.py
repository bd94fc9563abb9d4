"""Finds, checks and copies the LoRA adapter that `model.adapter` names."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.sources import Source, fetch, hub, is_remote, settle_path
from trainlane.data.sources.local import unwrap
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.model import Lora
from trainlane.stages import finding, stored, trained_model
from trainlane.stages.trained_model import TrainedModel
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import exclusive, key_of, seal, sha256_of
from trainlane.workspace.models import PROVENANCE

_CONFIG, _WEIGHTS, _RECORD = "adapter_config.json", "adapter_model.safetensors", "trainlane.json"
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}
_PLAIN: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none", None),
    "init_lora_weights": (True, False, "gaussian", "eva", None),  # the others change the base's weights
}
# With any of these, an adapter is more than two matrices beside an unchanged layer.
_VARIANTS = ("use_dora", "lora_bias", "modules_to_save", "layer_replication", "alora_invocation_tokens", "arrow_config")


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """A run or a published model becomes its folder, and so `current` the version that it is now."""
    name = settings.model.adapter
    if not name or is_remote(name):
        return settings
    return settings.replace(model={"adapter": workspace.portable(_located(name, workspace, folders))})


def _located(name: str, workspace: Workspace, folders: Sequence[Path]) -> Path:
    if any((folder / name / _CONFIG).exists() for folder in folders) or name.startswith((".", "/", "~")):
        path = workspace.root / settle_path("model.adapter", name, workspace, folders)
        if not ((path / ".state").exists() or (path / "current").exists()):
            return path
        name = str(path)
    try:
        return finding.find_model(name, workspace.root).folder
    except InputError as error:
        hint = [f"For the hub, write hf://{name}"] if "/" in name and hub.NAME.fullmatch(name) else []
        raise InputError(f"model.adapter: {error}", *hint) from None


def _folder(address: str, workspace: Workspace) -> Path:
    if named := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?", address):
        repository = hub.Repository("model", named[1], workspace)
        commit, wanted = repository.commit(named[2] or ""), (_CONFIG, _WEIGHTS, _RECORD)
        return repository.download(
            commit, "adapter", lambda: [f for f in repository.files(commit) if f.path in wanted]
        )[0]
    path = fetch(address, workspace).path if is_remote(address) else workspace.root / address
    stored.check(workspace, path)
    return unwrap(path) if path.is_dir() else path


def _config(folder: Path, address: str) -> dict[str, Any]:
    if (folder / "config.json").exists() and not (folder / _CONFIG).exists():
        raise InputError(f"model.adapter: {address} is a whole model, and no adapter. Give it as model.name.")
    if not ((folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file()):
        raise InputError(f"model.adapter: {address} is not a folder with {_CONFIG} and {_WEIGHTS}.")
    try:
        config: dict[str, Any] = _PEFT_DEFAULTS | json.loads((folder / _CONFIG).read_bytes())
    except (ValueError, TypeError) as error:
        raise InputError(f"model.adapter: {folder / _CONFIG} is not an adapter's configuration ({error}).") from None
    odd = [key for key, usual in _PLAIN.items() if config.get(key) not in usual] + list(filter(config.get, _VARIANTS))
    if odd:
        raise InputError(
            f"model.adapter: {address} has {odd[0]}={config.get(odd[0])}, and only plain LoRA can be continued. "
            "Merge it into its base with peft, and give the result as model.name."
        )
    return config


def settled(settings: Settings, workspace: Workspace) -> Settings:
    """With the adapter's own rank and scale."""
    if not (address := settings.model.adapter):
        return settings
    config, lora, usual = _config(_folder(address, workspace), address), settings.lora, Lora()
    theirs = {"rank": config["r"], "alpha": config["lora_alpha"], "target_modules": config.get("target_modules")}
    for name, value in theirs.items():
        ours = getattr(lora, name)
        is_same = set(ours) == set(value) if isinstance(ours, list) and isinstance(value, list) else ours == value
        if ours != getattr(usual, name) and not is_same:
            raise InputError(
                f"lora.{name} is {ours}, but the adapter {address} has {value}. Unset it, with lora.{name}="
            )
    return settings.replace(lora={"rank": int(theirs["rank"]), "alpha": max(round(theirs["alpha"]), 1)})


def _made_here(folder: Path, workspace: Workspace) -> TrainedModel | None:
    if folder.name == "model" and (run := RunFolder(folder.parent)).plan.exists():
        return trained_model.of_run(run)
    return trained_model.of_version(folder, workspace) if (folder / PROVENANCE).exists() else None


def _check_origin(settings: Settings, origin: TrainedModel, base: Source) -> None:
    theirs, ours = Settings.model_validate(origin.settings), settings.model
    if origin.base_model_digest not in ("", base.digest):
        revision = f" model.revision={theirs.model.revision}" if theirs.model.revision else ""
        raise InputError(
            f"The adapter {ours.adapter} was trained on another base model than {ours.name} is now.",
            f"Set model.name={theirs.model.name}{revision}, and restore that if it has changed.",
        )
    if theirs.model.new_tokens != ours.new_tokens:
        raise InputError(f"The adapter {ours.adapter} needs model.new_tokens={json.dumps(theirs.model.new_tokens)}.")
    if theirs.data.chat_template != settings.data.chat_template:
        console.warn(
            f"{ours.adapter} was trained with another data.chat_template, so it gets prompts that it has not learnt"
        )


def download(settings: Settings, workspace: Workspace, base: Source) -> Path:
    """A copy, named by its content, as the run that made it may export again."""
    address = settings.model.adapter
    folder = _folder(address, workspace)
    named = str(_config(folder, address).get("base_model_name_or_path") or "")
    if origin := _made_here(folder, workspace):
        _check_origin(settings, origin, base)
    elif Path(named).name.lower() != Path(settings.model.name).name.lower():
        console.warn(
            f"the adapter is for {named or 'an unnamed base'}, and is of use only if that is {settings.model.name}"
        )
    digests = {name: sha256_of(folder / name) for name in (_CONFIG, _WEIGHTS, _RECORD) if (folder / name).exists()}
    copy = Download(workspace, key_of("adapter", digests))
    with exclusive(copy.path, "copying the same adapter"):
        if not copy.is_reusable():
            with copy.writing() as staging:
                for name, digest in digests.items():
                    if sha256_of(shutil.copyfile(folder / name, staging / name)) != digest:
                        raise InputError(f"{folder} changed while it was copied. Run again when it is at rest.")
                seal(staging)
    console.note(f"continuing from the adapter {address}")
    return copy.path


def ancestors(model: Path) -> list[dict[str, str]]:
    """The adapters that an exported model goes back to, the nearest first."""
    try:
        return list(json.loads((model / _RECORD).read_bytes())["started_from"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
