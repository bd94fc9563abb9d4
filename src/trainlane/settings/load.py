"""From a recipe and overrides to checked settings. Later layers win."""

import difflib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from trainlane import console
from trainlane.errors import InputError
from trainlane.escaping import KFP_SYNTAX, escape_kfp_syntax
from trainlane.settings import limits, unsupported
from trainlane.settings.fields import TEXT
from trainlane.settings.schema import Settings
from trainlane.settings.text import MAX_BYTES, parse_override, parse_yaml
from trainlane.tasks import registry

RECIPES = Path(__file__).parent.parent / "recipes"

_DEFAULTS = {entry.key: entry.value for entry in Settings().entries()}
_SECTIONS = {key.partition(".")[0] for key in _DEFAULTS if "." in key}
_NOT_TEXT = re.compile(r"(?<!\\)(\\\\)*\\u0000|[\ud800-\udfff]")  # in JSON
_NAMES_ELSEWHERE = {"pretrained": "weights", "lr": "learning_rate"}
# These describe one source, and would be wrong for another.
_BOUND_TO_SOURCE = {
    f"data.{name}" for name in ("sha256", "mirrors", "classes", "format", "class_map", "image_field", "label_field")
}


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def find_recipe(recipe: str, folders: Sequence[Path] = (Path(),)) -> Path | None:
    """The file that a recipe's name or path stands for. None when the recipe is YAML text."""
    shipped = shipped_recipes()
    if recipe in shipped:
        return shipped[recipe]
    for folder in folders:
        path = folder / os.path.expanduser(recipe)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 (unlike Path's, it accepts any text)
            return path.absolute()
    if "\n" in recipe or ": " in recipe or recipe.startswith("{"):
        return None
    if not re.search(r"/|\.ya?ml$", recipe):
        unsupported.refuse(recipe)
    raise InputError(
        f"'{recipe}' is neither a file nor a shipped recipe.{suggest(recipe, shipped)} "
        f"The shipped ones are {', '.join(shipped)}."
    )


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if key in _SECTIONS:
        if not isinstance(value, dict | None):
            raise InputError(f"'{key}' is a section, and takes settings such as {_nearest(key + '.')}.")
        for inner, item in (value or {}).items():
            yield from _flatten(f"{key}.{inner}", item)
    elif key in _DEFAULTS or isinstance(_DEFAULTS.get(".".join(key.split(".")[:2])), dict):
        if _NOT_TEXT.search(json.dumps([key, value], ensure_ascii=False)):
            raise InputError(f"{key!a} holds a NUL, or bytes that are not UTF-8. Type it again, or rename the file.")
        yield key, value
    else:
        unsupported.refuse(key)
        raise InputError(f"Unknown setting {key[:100]!r}. Did you mean '{_nearest(key[:100])}'?")


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2]
    same_name = [known for known in _DEFAULTS if known.rpartition(".")[2] == _NAMES_ELSEWHERE.get(name, name)]
    candidates = same_name or [*_DEFAULTS, *(() if "." in key else _SECTIONS)]
    return difflib.get_close_matches(key, candidates, n=1, cutoff=0)[0]


def _recipe_layer(recipe: str, folders: Sequence[Path]) -> dict[str, Any]:
    path = find_recipe(recipe, folders)
    origin = str(path or "The recipe")
    if path:
        with path.open("rb") as file:
            document = parse_yaml(file.read(MAX_BYTES + 1), origin)
    else:
        document = parse_yaml(recipe, origin)
    if not isinstance(document, dict):
        raise InputError(f"{origin} should be a mapping of settings, such as 'train: {{epochs: 3}}'.")
    layer: dict[str, Any] = {}
    for key, value in (pair for item in document.items() for pair in _flatten(*item)):
        if key in layer:
            raise InputError(f"{origin} gives '{key}' twice. Keep one.")
        layer[key] = value
    return layer


def _outdated(flat: Mapping[str, Any], layer: Mapping[str, Any]) -> Iterator[tuple[str, Iterable[str]]]:
    """Each of a layer's settings that makes earlier ones wrong, with those."""
    for key, bound in (("data.source", sorted(_BOUND_TO_SOURCE)), ("model.name", ["model.revision"])):
        if key in flat and layer.get(key, flat[key]) != flat[key]:
            yield key, bound
    if layer.get("data.mix") and flat.get("data.source"):
        yield "data.mix", ["data.source", *sorted(_BOUND_TO_SOURCE)]
    if layer.get("data.source"):
        yield "data.source", ["data.mix"]
    has_own_code = any(":" in str(given.get("task")) or given.get("train.script") for given in (flat, layer))
    if "/" in str(layer.get("model.name")) and not has_own_code:
        yield "model.name", ["model.weights"]  # it has its own
    if layer.get("model.method") == "full":
        yield "model.method", [key for key in flat if key.startswith("lora.")]
    if layer.get("train.epochs"):
        yield "train.epochs", ["train.max_steps"]  # it would silently outrank the newer wish


def _merge(layers: Sequence[Mapping[str, Any]], *, warn: bool) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for number, layer in enumerate(layers):
        for cause, keys in _outdated(flat, layer):
            dropped = {key: flat.pop(key) for key in keys if key in flat}
            lost = [
                key
                for key, value in dropped.items()
                if value is not None
                and str(value).lower() not in (str(_DEFAULTS[key]).lower(), "auto")
                and not any(key in later for later in layers[number:])
            ]
            if lost and warn:
                console.warn(f"overriding {cause} drops the recipe's {', '.join(lost)}; to keep one, override it too")
        for key, value in layer.items():
            if key not in _DEFAULTS:  # one item of a mapping, such as cluster.env.NCCL_DEBUG
                section, name, item = key.split(".", 2)
                key = f"{section}.{name}"
                items = flat[key] = flat[key] if isinstance(flat.get(key), dict) else {}
                if value is None:
                    items.pop(item, None)
                else:
                    items[item] = value
            else:
                flat[key] = dict(value) if isinstance(value, dict) else value  # a copy, as its items may be set
    spec = registry.spec_for(str(flat.get("task") or registry.DEFAULT_TASK), str(flat.get("data.kind") or "auto"))
    flat |= {key: value for key, value in spec.defaults(flat).items() if flat.get(key) is None}
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if value is not None and not (value == "auto" and _DEFAULTS[key] is None):
            (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _validate(values: dict[str, Any], asked: Collection[str]) -> Settings:
    """A stored recipe holds every default, so a default value counts as a wish only under a key in `asked`."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if key == "model.method":
                unsupported.refuse(str(problem["input"]))
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            given = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}, but"
            problems.append(f"{key}{given or ':'} {reason.partition(', unable to')[0]}.")
        raise InputError(*problems) from None
    for entry in settings.entries():
        if entry.value == entry.field.default and entry.key not in asked:
            continue
        if entry.only not in ("", settings.kind, settings.task):
            actual = f"run's data is for {settings.kind}" if settings.has_own_code else f"task is {settings.task}"
            raise InputError(f"{entry.key} applies to {entry.only}, and this {actual}. Remove it.")
        if entry.key.startswith("lora.") and settings.model.method == "full":
            raise InputError(f"{entry.key} applies to adapters, and model.method is full. Remove it.")
    if settings.model.adapter and settings.model.method == "full":
        raise InputError(
            "model.adapter does not apply, as model.method is full. "
            "Export that adapter's run with lora.merge=true, and give its model/merged folder as model.name."
        )
    if settings.model.revision and settings.kind != TEXT and not settings.has_library_model:
        raise InputError("model.revision applies where model.name is a model on the hub. Remove it.")
    if settings.model.weights and settings.has_library_model:
        raise InputError(f"model.weights does not apply, as {settings.model.name} has its own. Remove it.")
    if settings.model.freeze and not (settings.model.weights or settings.has_library_model):
        raise InputError("model.freeze would keep random weights. Give model.weights, or a pretrained model.name.")
    if settings.model.method == "qlora" and settings.train.parallelism != "ddp":
        raise InputError("4-bit weights cannot be sharded. Set train.parallelism=ddp, or model.method=lora.")
    if not settings.model.name and (settings.spec.has_base_model or not settings.has_own_code):
        raise InputError("model.name is not set. Give it in the recipe, or add model.name=... to the overrides.")
    limits.check(settings)
    return settings


def flat_overrides(overrides: Iterable[str]) -> list[tuple[str, Any]]:
    """Each dotted key with its value."""
    return [pair for item in overrides for pair in _flatten(*parse_override(item))]


def load(
    recipe: str,
    overrides: Iterable[str] = (),
    form: Mapping[str, Any] | None = None,
    folders: Sequence[Path] = (Path(),),
) -> Settings:
    """Merge defaults, a recipe (a shipped name, a file in `folders`, or YAML), a run form and overrides."""
    pairs = flat_overrides(overrides)
    for (key, value), (next_key, next_value) in itertools.pairwise(pairs):
        if key == next_key == "data.source" and str(value).endswith(".tar") and str(next_value).endswith(".tar"):
            raise InputError(
                f"data.source is given as {value} and as {next_value}, as a shell expands {{000..009}}. "
                "Put quotes around the pattern."
            )
    given = dict(pairs)
    asked = [key for key, value in given.items() if value is not None]
    layers = [_recipe_layer(recipe, folders), form or {}, given]
    # What a shipped recipe says of its sample data is nothing that the user asked for.
    return _validate(_merge(layers, warn=recipe not in shipped_recipes()), asked)


def _values(settings: Settings, *, brief: bool) -> dict[str, Any]:
    values = settings.model_dump(mode="json", exclude_defaults=brief)
    for key in settings.spec.defaults({}):  # left out, they would not be the schema's
        section, _, name = key.partition(".")
        values.setdefault(section, {})[name] = getattr(getattr(settings, section), name)
    return values


def dump(settings: Settings, *, brief: bool = False) -> str:
    """Settings as a recipe. A brief one leaves out the defaults."""
    return yaml.safe_dump(_values(settings, brief=brief), sort_keys=False, allow_unicode=True)


class _Quoting(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(
            tag, value, '"' if KFP_SYNTAX.search(value) or not value.isprintable() else style
        )

    def expect_flow_sequence(self) -> None:
        super().expect_flow_sequence()
        self.whitespace = not isinstance(self.events[0] if self.events else None, yaml.SequenceStartEvent)  # no `[[`


def as_parameter(settings: Settings) -> str:
    """A brief recipe in which KFP finds nothing to replace. It is one line, as a run form's fields are."""
    style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": MAX_BYTES}
    return escape_kfp_syntax(yaml.dump(_values(settings, brief=True), Dumper=_Quoting, **style).rstrip())
