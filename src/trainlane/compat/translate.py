"""From old flags and environment variables to settings. Each setting lists its old names; values are mapped here."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlane.errors import InputError
from trainlane.settings import Settings, load
from trainlane.settings.fields import TEXT

KEYS = {old: entry.key for entry in Settings().entries() for old in entry.old}
_SWITCHES = ("PEFT_METHOD_ENABLED", "QUANTIZATION_ENABLED", "LOGGING_STRATEGY", "FSDP_CONFIG")
_VARIABLES = (*(old for old in KEYS if old.isupper()), *_SWITCHES)
_NOT_FOR_A_SCRIPT = ("cluster.", "network.", "train.script")
_NEVER = 10**9
_USUAL_SAVE_STEPS = 500
_FSDP2_HAS_NO_USE_FOR = (
    *("fsdp_auto_wrap_policy", "fsdp_backward_prefetch_policy", "fsdp_forward_prefetch"),
    *("fsdp_state_dict_type", "fsdp_sync_module_states", "fsdp_use_orig_params"),
)

_TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_SHARDING = {"no_shard": "ddp", "full_shard": "fsdp", "shard_grad_op": "fsdp"}
_SHARDING |= {"hybrid_shard": "hybrid", "hybrid_shard_zero2": "hybrid", "auto_wrap": "", "offload": ""}
_CHOICES: dict[str, Mapping[str, Any]] = {
    "cluster.accelerator": {"nccl": "auto", "rccl": "auto", "gloo": "cpu"},
    "network.rdma": {word: "auto" if truth else "off" for word, truth in _TRUTH.items()},
    "model.method": {"lora": "lora", "none": "full"},
    "train.precision": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"},
    "train.save_epochs": {"epoch": 1, "steps": 0, "no": 0},
    "train.eval_epochs": {"epoch": 1, "steps": 0, "no": 0},
}


def _choose(name: str, word: str, choices: Mapping[str, Any]) -> Any:
    if word.lower() not in choices:
        raise InputError(f"{name} is '{word}', but should be one of {', '.join(choices)}.")
    return choices[word.lower()]


@dataclass
class Translation:
    given: Mapping[str, str]
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def take(self, wanted: Callable[[str], bool] = lambda key: True) -> None:
        """Carry over each value whose old name stands for one setting."""
        for old, key in KEYS.items():
            if old in self.given and wanted(key):
                value = self.given[old]
                self.values[key] = _choose(old, value, _CHOICES[key]) if key in _CHOICES else value

    def switch(self, name: str, default: bool) -> bool:
        return bool(_choose(name, self.given[name], _TRUTH)) if name in self.given else default

    def drop(self, wanted: Callable[[str], bool], reason: str) -> None:
        if names := [old for old, key in KEYS.items() if old in self.given and wanted(key)]:
            self.notes.append(f"{', '.join(names)}: no effect, as {reason}")
        for key in list(filter(wanted, self.values)):
            del self.values[key]

    @property
    def backend(self) -> str:
        return self.given.get("--backend", self.given.get("BACKEND", "")).lower()

    def settings(self) -> Settings:
        try:
            return load("{}", form=self.values)
        except InputError as error:
            raise self.with_old_names(error) from None

    def with_old_names(self, error: InputError) -> InputError:
        """Name the flag or the variable that the user wrote."""
        names = {key: old for old, key in KEYS.items() if old in self.given}
        return InputError(*(re.sub(r"^\w+\.\w+", lambda key: names.get(key[0], key[0]), line) for line in error.args))


def known_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Manifests write an empty value for one that is unset."""
    return {name: environment[name].strip() for name in _VARIABLES if environment.get(name, "").strip()}


def images(given: Mapping[str, str]) -> Translation:
    """ResNet-50, with the defaults of the script that this replaces."""
    fixed = {"model.name": "resnet50", "data.image_size": 224, "train.warmup": 0, "train.workers": 2}
    # It trained on all of train/, so without an evaluation folder we hold out the least that we can.
    made = Translation(given, fixed | {"train.eval_epochs": 0, "data.eval_fraction": 1e-9})
    made.take()
    values = made.values
    text_only = {entry.key for entry in Settings().entries() if entry.only == TEXT}
    if values.get("data.max_samples") == "-1":
        del values["data.max_samples"]
    if made.switch("--use_syn", False):
        values["data.source"] = "synthetic"
    if "data.source" not in values:
        raise InputError("--data_path is not given. Name a folder that holds train/CLASS/, or add --use_syn.")
    interval, batches = (str(values.get(f"train.{name}", "")) for name in ("log_steps", "accumulation_steps"))
    if batches.isdigit() and int(batches) and (interval or "10").isdigit():  # it counted batches, and we count steps
        values["train.log_steps"] = -(-int(interval or 10) // int(batches))
    if given.get("--save_strategy", "").lower() == "steps":
        values["train.save_steps"] = _USUAL_SAVE_STEPS
    if given.get("--evaluation_strategy", "").lower() == "steps":
        values["train.eval_steps"] = values.get("train.log_steps", 10)
    if values.get("train.eval_epochs") or "train.eval_steps" in values:
        del values["data.eval_fraction"]
    made.drop(lambda key: key in text_only or key == "train.parallelism", "this job trains on images")
    return made


def _fine_tuning(given: Mapping[str, str], is_here: bool) -> Translation:
    made = Translation(given, {"task": TEXT, "data.eval_fraction": 1e-9, "train.eval_epochs": 0})
    made.take()
    values = made.values
    if "data.source" not in values and not is_here:
        made.notes.append("TRAINING_DATA_PATH is not set: give data.source")
    for name in ["MODEL_NAME_OR_PATH", "TRAINING_DATA_PATH"] if is_here else ["MODEL_NAME_OR_PATH"]:
        if KEYS[name] not in values:
            raise InputError(f"{name} is not set. Fine-tuning needs MODEL_NAME_OR_PATH and TRAINING_DATA_PATH.")
    has_adapters = made.switch("PEFT_METHOD_ENABLED", "PEFT_METHOD" in given) and values.get("model.method") != "full"
    is_quantised = made.switch("QUANTIZATION_ENABLED", False)
    if is_quantised and not has_adapters:
        raise InputError(
            "QUANTIZATION_ENABLED needs adapters, as 4-bit weights cannot be trained. Set PEFT_METHOD=lora."
        )
    values["model.method"] = "qlora" if is_quantised else "lora" if has_adapters else "full"
    if not has_adapters:
        made.drop(lambda key: key.startswith("lora."), "every weight is trained; PEFT_METHOD=lora trains adapters")
    if not _choose("LOGGING_STRATEGY", given.get("LOGGING_STRATEGY", "steps"), {"steps": 1, "epoch": 0, "no": 0}):
        values["train.log_steps"] = _NEVER  # an epoch's end always has a row
    words = given.get("FSDP", "").replace(",", " ").split()
    modes = [mode for word in words if (mode := _choose("FSDP", word, _SHARDING))]
    values["train.parallelism"] = modes[0] if modes else "fsdp" if words else "ddp"
    if is_quantised:
        made.drop(lambda key: key == "train.parallelism", "4-bit weights cannot be sharded")
    if values.get("train.parallelism", "ddp") != "ddp":
        values["train.cpu_offload"] = "offload" in words
        if "FSDP_CONFIG" in given and is_here:
            values["train.cpu_offload"] |= _offloads(Path(given["FSDP_CONFIG"]), made.notes)
        elif "FSDP_CONFIG" in given:
            made.notes.append("FSDP_CONFIG: if that file sets fsdp_offload_params, set train.cpu_offload")
    return made


def _offloads(path: Path, notes: list[str]) -> bool:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"FSDP_CONFIG: {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"FSDP_CONFIG: {path} is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise InputError(f'FSDP_CONFIG: {path} should hold an object, such as {{"fsdp_offload_params": "False"}}.')
    offloads = _choose(f"fsdp_offload_params in {path}", str(config.pop("fsdp_offload_params", False)), _TRUTH)
    if unknown := [name for name in config if name not in _FSDP2_HAS_NO_USE_FOR]:
        notes.append(f"{', '.join(unknown)} in FSDP_CONFIG: not known, and without effect")
    return bool(offloads)


def _script(given: Mapping[str, str], output: str) -> Translation:
    made = Translation(given)
    made.take(lambda key: key.startswith(_NOT_FOR_A_SCRIPT))
    left_out = ["PEFT_METHOD_ENABLED"]
    if not made.switch("QUANTIZATION_ENABLED", False):
        left_out.append("QUANTIZATION_ENABLED")
    if not made.switch("PEFT_METHOD_ENABLED", True):
        left_out += [old for old, key in KEYS.items() if key == "model.method" or key.startswith("lora.")]
    command = [given["TRAINING_SCRIPT"], "--output_dir", output]
    for name, value in given.items():
        if name not in left_out and not KEYS.get(name, "").startswith(_NOT_FOR_A_SCRIPT):
            command += [
                f"--{name.lower()}",
                *(value.replace(",", " ").split() if name == "TARGET_MODULES" else [value]),
            ]
    made.values["train.script"] = command
    return made


def variables(given: Mapping[str, str], output: str, *, is_here: bool = True) -> Translation:
    """The container's job: a script's, fine-tuning, or images.

    `output` is where a script is told to write. Unless `is_here`, the image's files and variables are out of sight.
    """
    if "TRAINING_SCRIPT" in given:
        return _script(given, output)
    if "MODEL_NAME_OR_PATH" in given or "TRAINING_DATA_PATH" in given:
        return _fine_tuning(given, is_here)
    if "DATA_PATH" in given:
        return images(given)
    raise InputError(
        "There is nothing to train. Set DATA_PATH for images, MODEL_NAME_OR_PATH and TRAINING_DATA_PATH "
        "for fine-tuning, or TRAINING_SCRIPT."
    )
