"""Describes the public surface of whichever Trainlane is imported, and finds what one description breaks of another.

A release records its own with `python -m tests.support.surface tests/fixtures/surface-N.json`.
A description maps names to facts, and `A > B` names a part of A. Whatever cannot be found is left out,
so that the comparison can name it.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import json
import pkgutil
import re
import sys
import types
import typing
from pathlib import Path
from unittest import mock

import typer
import yaml
from pydantic import BaseModel

import trainlane
from trainlane import api, client
from trainlane.cli.main import app
from trainlane.compat import translate
from trainlane.pipelines import COMPILED
from trainlane.settings import Settings, load, shipped_recipes

# The classes are internal. When one moves, change its address here.
JSON = {
    "result.json": "trainlane.client:Result",
    "provenance.json": "trainlane.workspace.models:Provenance",
    "manifest.json": "trainlane.data.shards.format:Manifest",
    "complete.json": "trainlane.training.checkpoints:Complete",
    "config.json": "trainlane.tasks.image_classification.task:Config",
    "trainlane.json": "trainlane.tasks.causal_lm.exported:Card",
    "runs --json": "trainlane.client:RunSummary",
    "models --json": "trainlane.client:ModelVersion",
    "schedule list --json": "trainlane.client:Schedule",
    "doctor --json": "trainlane.client:Diagnosis",
}
EXIT_CODES = {
    "the run failed": "trainlane.client:TrainlaneError.exit_code",
    "bad settings or input": "trainlane.client:InputError.exit_code",
    "the gate refused the model": "trainlane.client:Rejected.exit_code",
    "a node stopped early": "trainlane.workspace.records:STOPPED_EARLY",
}
# These addresses lie in users' compiled pipelines, batch scripts and stored settings, so they cannot move.
CALLED_BY_PIPELINES = [
    *(f"trainlane.stages.{name}:{name}" for name in ("plan", "download", "shard", "train", "evaluate", "promote")),
    *(f"trainlane.stages.pointers:{kind}Pointer.{way}" for kind in ("Dataset", "Model") for way in ("read", "publish")),
]
MODULES = [
    *("trainlane", "trainlane.launch.slurm", "trainlane.node", "trainlane.stages.shard_job"),
    *("trainlane.compat.resnet", "trainlane.compat.convert", "trainlane.compat.entrypoint"),
]
TASKS = ["trainlane.tasks.classic:Classic"]
# Those that stand for a setting are recorded with the drop-in jobs.
ENVIRONMENT = [
    *(f"TRAINLANE_{name}" for name in ("DATASET", "BASE_MODEL", "OUTPUT", "CHECKPOINTS", "METRICS")),
    *("TRAINLANE_TOKEN", "TRAINLANE_WORKSPACE", "KF_PIPELINES_ENDPOINT", "OUTPUT_DIR", "SHARED_PATH", "HF_HOME"),
    *("MASTER_ADDR", "MASTER_PORT", "PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID", "RANK"),
]
MADE_BY_USERS = {"Server"}  # the other classes are handed out, so their constructors are internal

_EXPORTED = {getattr(module, name): name for module in (api, client) for name in module.__all__}
_WIDER = {
    "int": {"float"},
    "list": {"Sequence", "Collection", "Iterable"},
    "Sequence": {"Collection", "Iterable"},
    "dict": {"Mapping"},
}
_LIMITS = {"ge": 1, "gt": 1, "min_length": 1, "le": -1, "lt": -1, "max_length": -1}  # the way in which each tightens


def _find(address):
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(address)
    return None


def _plain(value):
    return json.loads(
        json.dumps(value, default=lambda item: item.model_dump() if _is_record(type(item)) else str(item))
    )


def _is_record(kind):
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def alternatives(kind):
    """A type as a list with no unions in it. The names of internal classes are left out, as they may change."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [name for argument in arguments for name in alternatives(argument)]
    if origin is typing.Literal:
        return [repr(argument) for argument in arguments]
    if origin:
        return [f"{origin.__name__}[{', '.join(each)}]" for each in itertools.product(*map(alternatives, arguments))]
    if isinstance(kind, list):  # a callable's parameters
        return [
            f"Parameters[{', '.join(each)}]" if each else "None" for each in itertools.product(*map(alternatives, kind))
        ]
    if kind in (None, types.NoneType):
        return ["None"]
    if kind in (inspect.Parameter.empty, ...):
        return ["Any"]
    if _is_record(kind) or getattr(kind, "__module__", "").startswith("trainlane."):
        return [_EXPORTED.get(kind, "Internal")]
    return [getattr(kind, "__name__", None) or kind._name]


def _limits(constraints):
    return {name: getattr(item, name) for item in constraints for name in _LIMITS if hasattr(item, name)}


def function(name, target):
    signature = inspect.signature(target, eval_str=True)
    yield name, {"types": alternatives(signature.return_annotation)}
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    for position, parameter in enumerate(parameters):
        facts = {"types": alternatives(parameter.annotation)}
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = position
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["keyword"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = _plain(parameter.default)
        elif not stars:
            facts["required"] = True
        yield f"{name} > {stars or parameter.name}", facts


def _records_in(kind):
    return [kind] if _is_record(kind) else [found for part in typing.get_args(kind) for found in _records_in(part)]


def fields(name, kind):
    """Only a pydantic field can be required: stored files are read into those, and lack a newer one."""
    if issubclass(kind, BaseModel):
        found = {key: (field.annotation, field.is_required()) for key, field in kind.model_fields.items()}
    else:
        found = {field.name: (field.type, False) for field in dataclasses.fields(kind)}
    for key, (annotation, is_required) in found.items():
        if not key.startswith("_"):
            yield f"{name} > {key}", {"types": alternatives(annotation)} | ({"required": True} if is_required else {})
            for inner in _records_in(annotation):
                yield from fields(f"{name} > {key}", inner)


def members(name, kind):
    yield name, {"bases": [base.__name__ for base in kind.__mro__[1:] if base in _EXPORTED or base is Exception]}
    if _is_record(kind):
        yield from fields(name, kind)
    if kind.__name__ in MADE_BY_USERS:
        yield from function(f"{name} > __init__", kind.__init__)
    for owner in reversed(kind.__mro__):
        if not owner.__module__.startswith("trainlane.") or (owner is not kind and _is_record(owner)):
            continue
        if not _is_record(owner):
            for key in re.findall(r"\bself\.([a-z]\w*)(?=[\w., ]*(?::[^=\n]+)? = )", inspect.getsource(owner)):
                yield f"{name} > {key}", {}
            for key, annotation in inspect.get_annotations(owner).items():
                if not key.startswith("_"):
                    yield f"{name} > {key}", {"types": alternatives(annotation)}
        for key, member in vars(owner).items():
            if key.startswith(("_", "model_")) and key not in ("__iter__", "__len__", "__str__", "_repr_html_"):
                continue
            if isinstance(member, types.FunctionType | classmethod | staticmethod):
                (_, facts), *parameters = function(f"{name} > {key}", getattr(kind, key))
                is_abstract = key in getattr(kind, "__abstractmethods__", ())
                yield f"{name} > {key}", facts | {"method": True} | ({"required": True} if is_abstract else {})
                yield from parameters
            elif isinstance(member, property | functools.cached_property) or not _is_record(owner):
                yield f"{name} > {key}", {}


def command(name, given):
    yield name, {}
    positionals = [parameter for parameter in given.params if parameter.param_type_name == "argument"]
    for parameter in given.params:
        facts = {"required": True} if parameter.required else {"default": _plain(parameter.default)}
        facts["types"] = alternatives(typing.get_type_hints(given.callback)[parameter.name])
        bounded = getattr(parameter, "type", parameter)  # older Typers keep the range on a Click type
        for limit, end in (("ge", "min"), ("le", "max")):
            if getattr(bounded, end, None) is not None:
                facts[limit] = getattr(bounded, end)
        if parameter.multiple or parameter.nargs == -1:
            facts["repeatable"] = True
        if parameter in positionals:
            yield f"{name} > {parameter.name}", facts | {"position": positionals.index(parameter)}
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} > {flag}", facts
    for word, inner in getattr(given, "commands", {}).items():
        yield from command(f"{name} {word}", inner)


def _values(settings):
    return {entry.key: _plain(entry.value) for entry in settings.entries()}


def _settings():
    for entry in Settings().entries():
        facts = {"default": _plain(entry.value), "types": alternatives(entry.field.annotation)}
        facts |= {
            "old names": entry.old,
            "tasks": [entry.only] if entry.only else ["causal-lm", "image-classification"],
        }
        yield f"setting {entry.key}", facts | _limits(entry.field.metadata) | ({"free": True} if entry.free else {})
    for method in ("lora", "qlora", "full"):
        text = load("{task: causal-lm}", ["model.name=any", f"model.method={method}"])
        yield f"defaults for text with {method}", {"values": _values(text)}
    for name in shipped_recipes():
        yield f"recipe {name}", {"values": _values(load(name))}


def _pipeline():
    yield "pipeline", {}
    root = next(yaml.safe_load_all(COMPILED.read_text()))["root"]
    for name, parameter in root["inputDefinitions"]["parameters"].items():
        facts = {"default": parameter["defaultValue"]} if "defaultValue" in parameter else {"required": True}
        yield f"pipeline > {name}", facts | {"types": [parameter["parameterType"]]}


class _Parsing(Exception):
    """Carries a parser out of the command that made it."""


def _flags(module):
    def intercept(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", intercept):
            pkgutil.resolve_name(f"{module}:main")()
    except _Parsing as parsing:
        for action in parsing.args[0]._actions:
            facts = {"required": True} if action.required else {}
            facts |= {"types": [repr(choice) for choice in action.choices or ()] or ["str"], "takes": action.nargs}
            for flag in action.option_strings:
                yield f"python -m {module} > {flag}", facts


def _modules():
    for module in MODULES:
        with contextlib.suppress(ImportError):
            spec = importlib.util.find_spec(module)
            if spec and spec.submodule_search_locations:
                is_runnable = importlib.util.find_spec(f"{module}.__main__")
            else:
                is_runnable = spec and '__name__ == "__main__"' in Path(spec.origin).read_text()
            if is_runnable:
                yield f"python -m {module}", {}
                if module in ("trainlane.compat.resnet", "trainlane.compat.convert"):
                    yield from _flags(module)


def _drop_ins():
    tuning = {"MODEL_NAME_OR_PATH": "model", "TRAINING_DATA_PATH": "rows"}
    jobs = {"images": {"DATA_PATH": "data"}, "fine-tuning": tuning, "LoRA": tuning | {"PEFT_METHOD": "lora"}}
    for name, given in jobs.items():
        yield f"drop-in job for {name}", {"values": _values(translate.variables(given, "out").settings())}
    for variable in translate._VARIABLES:
        yield f"drop-in variable {variable}", {}
    for key, words in (translate._CHOICES | {"train.parallelism": translate._SHARDING}).items():
        yield f"drop-in words for {key}", {"values": dict(words)}


def _environment():
    source = "".join(path.read_text() for path in Path(trainlane.__file__).parent.rglob("*.py"))
    return ((f"environment variable {name}", {}) for name in ENVIRONMENT if f'"{name}"' in source)


def _python():
    for module in (api, client):
        for name in module.__all__:
            target = getattr(module, name)
            yield from (members if isinstance(target, type) else function)(f"{module.__name__}.{name}", target)
    for address in CALLED_BY_PIPELINES:
        if target := _find(address):
            yield from function(address, target)
    if evaluate := _find("trainlane.stages.evaluate:evaluate"):  # a compiled pipeline reads the fields of its result
        yield from fields("trainlane.stages.evaluate:evaluate > result", typing.get_type_hints(evaluate)["return"])
    yield from ((f"task {address}", {}) for address in TASKS if _find(address))


def describe():
    found = dict(command("command trainlane", typer.main.get_command(app)))
    for part in (_settings, _pipeline, _python, _modules, _drop_ins, _environment):
        found.update(part())
    for name, address in JSON.items():
        if kind := _find(address):
            found.update([(name, {}), *fields(name, kind)])
    for meaning, address in EXIT_CODES.items():
        if (code := _find(address)) is not None:
            found[f"exit code when {meaning}"] = {"code": code}
    return found


def _covers(new, old):
    """Whether every value of the old type is one of the new. Both are syntax trees."""
    if ast.dump(new) == ast.dump(old) or ast.unparse(new) in ("Any", "object"):
        return True
    if isinstance(old, ast.Constant):
        return ast.unparse(new) == type(old.value).__name__
    if isinstance(old, ast.Subscript) and isinstance(new, ast.Subscript):
        ours, theirs = (getattr(kind.slice, "elts", [kind.slice]) for kind in (new, old))
        return _covers(new.value, old.value) and len(ours) == len(theirs) and all(map(_covers, ours, theirs))
    return ast.unparse(new) in _WIDER.get(ast.unparse(old), ())


def _changes(old, new):
    if new.get("required") and not old.get("required"):
        yield "is now required"
    if new.get("method") and not old.get("method"):
        yield "is now a method"
    for limit, way in _LIMITS.items():
        if limit in new and (limit not in old or way * new[limit] > way * old[limit]):
            yield f"has a tighter limit, {limit}={new[limit]}"
    for fact, was in old.items():
        now = new.get(fact)
        if fact == "types":
            kinds = [ast.parse(kind, mode="eval").body for kind in now or ["Any"]]
            lost = [kind for kind in was if not any(_covers(k, ast.parse(kind, mode="eval").body) for k in kinds)]
            yield from (f"no longer allows {kind}" for kind in lost)
        elif fact in ("old names", "tasks", "bases"):
            yield from (f"lost {item} from its {fact}" for item in was if item not in (now or ()))
        elif fact == "values":
            for key, value in was.items():
                if key not in now:
                    yield f"lost {key}"
                elif now[key] != value:
                    yield f"changed {key} from {value!r} to {now[key]!r}"
        elif fact in ("required", *_LIMITS):  # to drop one of these breaks nothing
            continue
        elif fact not in new:
            yield f"is no longer {fact}" if was is True and fact != "default" else f"lost its {fact}"
        elif now != was:
            yield f"changed its {fact} from {was!r} to {now!r}"


def breaks(released, current):
    """One line for each thing that worked with the release and no longer does. Additions give none."""
    found = []
    for name, old in released.items():
        if name in current:
            found += [f"{name} {change}" for change in _changes(old, current[name])]
        elif (owner := name.rpartition(" > ")[0]) in current or owner not in released:
            found.append(f"{name} was removed or renamed")
    for name, new in current.items():
        if name not in released and new.get("required") and name.rpartition(" > ")[0] in released:
            found.append(f"{name} is new and required")
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(describe().items())]
    with Path(sys.argv[1]).open("x") as file:  # a release's record is never rewritten
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"recorded {len(lines)} names of {trainlane.__file__}")
