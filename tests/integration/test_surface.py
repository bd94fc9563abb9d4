"""What a release offered keeps working. A release's record is never rewritten: the next release adds its own."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
import typer
from pydantic import BaseModel, create_model

from tests.support import surface
from tests.support.command import ROOT

RECORDS = sorted((ROOT / "tests/fixtures").glob("surface-*.json"))

# Breaks that were chosen, each as the comparison words it, with its reason.
DELIBERATE: dict[str, str] = {
    f"recipe {change}": "it suits the recipe's hardware, and a run may continue with another value of a free setting"
    for change in (
        "imagenet-resnet50 changed train.compile from False to 'auto'",
        "lumi-resnet50 changed train.compile from False to 'auto'",
        "llama-lora-roce changed train.compile from False to 'auto'",
        "llama-lora-roce changed train.parallelism from 'fsdp' to 'ddp'",
        "llama-lora-roce changed train.gradient_checkpointing from True to False",
    )
}


@pytest.fixture(scope="module")
def current():
    return surface.describe()


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_nothing_that_a_release_offered_is_broken(record, current):
    broken = [line for line in surface.breaks(json.loads(record.read_text()), current) if line not in DELIBERATE]
    assert not broken, "\n".join(["These break users of the release:", *broken])


@pytest.mark.parametrize(
    "name",
    [
        "command trainlane schedule pause",
        "command trainlane logs > -f",
        "setting train.epochs",
        "recipe photos",
        "pipeline > nodes",
        "trainlane.api.Job > world_size",
        "trainlane.api.Loader > state_dict",
        "trainlane.api.Task > base_model",
        "trainlane.client.Server > submit > image",
        "python -m trainlane.compat.resnet > --use_syn",
        "python -m trainlane.compat.convert > --root_dir",
        "drop-in variable LORA_R",
        "environment variable TRAINLANE_OUTPUT",
        "exit code when the gate refused the model",
        "result.json > gate > published",
        "provenance.json > files",
        "manifest.json > splits > shards > xxh128",
        "complete.json > scaler",
        "doctor --json > findings > level",
        "trainlane.stages.evaluate:evaluate > result > matrix",
        "python -m trainlane.stages.shard_job",
    ],
)
def test_the_loss_of_any_kind_of_thing_is_named(name, current):
    released = json.loads(RECORDS[0].read_text())
    rest = {key: facts for key, facts in current.items() if key != name and not key.startswith(f"{name} > ")}
    assert set(surface.breaks(released, rest)) - set(surface.breaks(released, current)) == {
        f"{name} was removed or renamed"
    }


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("setting train.epochs", {"default": 2}, "changed its default from 1 to 2"),
        ("setting train.epochs", {"ge": 2}, "has a tighter limit, ge=2"),
        ("setting train.epochs", {"le": 9}, "has a tighter limit, le=9"),
        ("setting train.epochs", {"old names": ["NUM_TRAIN_EPOCHS"]}, "lost --num_train_epochs from its old names"),
        ("setting train.epochs", {"tasks": ["causal-lm"]}, "lost image-classification from its tasks"),
        ("setting train.epochs", {"free": False}, "changed its free from True to False"),
        ("setting train.optimizer", {"types": ["'adamw'", "'lion'"]}, "no longer allows 'sgd'"),
        ("recipe photos", {"values": {"train.seed": 1}}, "changed train.seed from 0 to 1"),
        ("pipeline > nodes", {"types": ["STRING"]}, "no longer allows NUMBER_INTEGER"),
        ("exit code when the gate refused the model", {"code": 1}, "changed its code from 3 to 1"),
        ("trainlane.client.Rejected", {"bases": ["Exception"]}, "lost TrainlaneError from its bases"),
        ("trainlane.api.Task > export", {"required": True}, "is now required"),
        ("trainlane.api.Job > classes", {"method": True}, "is now a method"),
    ],
)
def test_a_changed_fact_is_named(name, change, said):
    released = json.loads(RECORDS[0].read_text())
    later = copy.deepcopy(released)
    for fact, value in change.items():
        later[name][fact] = later[name][fact] | value if fact == "values" else value
    assert surface.breaks(released, later) == [f"{name} {said}"]


def released(a: str | Path, b: list[int], *, c: Literal["x", "y"] = "x"): ...
def widened(a: Any, b: Sequence[float], d: int = 0, *, c: str = "x", e: int = 0): ...
def renamed(a: str | Path, b: list[int], *, d: Literal["x", "y"] = "x"): ...
def reordered(b: list[int], a: str | Path, *, c: Literal["x", "y"] = "x"): ...
def by_keyword(a: str | Path, *, b: list[int], c: Literal["x", "y"] = "x"): ...
def by_position(a: str | Path, /, b: list[int], *, c: Literal["x", "y"] = "x"): ...
def other_default(a: str | Path, b: list[int], *, c: Literal["x", "y"] = "y"): ...
def no_default(a: str | Path, b: list[int], *, c: Literal["x", "y"]): ...
def one_more(a: str | Path, b: list[int], *, c: Literal["x", "y"] = "x", d: int): ...
def narrowed(a: Path, b: list[bool], *, c: Literal["x"] = "x"): ...


@pytest.mark.parametrize(
    ("later", "said"),
    [
        (widened, []),
        (renamed, ["c was removed or renamed"]),
        (reordered, ["a changed its position from 0 to 1", "b changed its position from 1 to 0"]),
        (by_keyword, ["b lost its position"]),
        (by_position, ["a is no longer keyword"]),
        (other_default, ["c changed its default from 'x' to 'y'"]),
        (no_default, ["c is now required", "c lost its default"]),
        (one_more, ["d is new and required"]),
        (narrowed, ["a no longer allows str", "b no longer allows list[int]", "c no longer allows 'y'"]),
    ],
)
def test_a_function_may_only_widen(later, said):
    before, after = (dict(surface.function("f", function)) for function in (released, later))
    assert surface.breaks(before, after) == [f"f > {line}" for line in said]


def test_a_command_may_only_widen():
    def described(function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        return dict(surface.command("c", typer.main.get_command(app)))

    def before(a: str, b: str, days: Annotated[float, typer.Option("--days", "-d", min=0)] = 30): ...
    def wider(a: str, b: str, days: Annotated[float, typer.Option("--days", "-d")] = 30, new: bool = False): ...
    def after(b: str, a: str, new: Annotated[int, typer.Option()], days: Annotated[int, typer.Option(min=1)] = 7): ...

    assert surface.breaks(described(before), described(wider)) == []
    assert surface.breaks(described(before), described(after)) == [
        "c > a changed its position from 0 to 1",
        "c > b changed its position from 1 to 0",
        "c > --days has a tighter limit, ge=1",
        "c > --days changed its default from 30 to 7",
        "c > --days no longer allows float",
        "c > -d was removed or renamed",
        "c > --new is new and required",
    ]


def test_a_record_may_gain_only_fields_that_stored_files_can_lack():
    class Inner(BaseModel):
        size: int

    def described(inner, **more):
        return dict(surface.fields("r", create_model("Outer", parts=(list[inner], ...), **more)))

    optional = create_model("Renamed", size=(int, ...), digest=(str, ""))
    assert surface.breaks(described(Inner), described(optional, extra=(Inner | None, None))) == []
    assert surface.breaks(described(Inner), described(create_model("Inner", length=(int, ...)))) == [
        "r > parts > size was removed or renamed",
        "r > parts > length is new and required",
    ]
