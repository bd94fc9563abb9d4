"""Commands that work on this machine."""

import json
import time
from collections.abc import Mapping
from typing import Annotated

import typer

from trainlane import client, console
from trainlane.cli.options import MODEL, WORKSPACE, Json, Model, Name, Overrides, Recipe, Workspace
from trainlane.escaping import printable
from trainlane.settings import shipped_recipes
from trainlane.stages.finding import find_run
from trainlane.tasks.ask import MAX_TOKENS
from trainlane.workspace.layout import EVALUATIONS
from trainlane.workspace.models import superseded

app = typer.Typer()

_CUT = "warning: this answer was cut, at --max-tokens={} or at the end of the model's context"


def _headline(result: client.Result) -> str:
    samples = result.evaluation.get("samples")
    return console.headline(result.evaluation) + (f" on {console.count(samples, 'sample')}" if samples else "")


def _print_rows(rows: Mapping[str, object]) -> None:
    for label, value in rows.items():
        if value:
            print(f"  {label:<11} {printable(value)}")


@app.command()
def run(recipe: Recipe, overrides: Overrides = None, workspace: Workspace = WORKSPACE, name: Name = "") -> None:
    """Run the whole pipeline here.

    Its steps are plan, download, shard, train, evaluate and promote. Settings are not flags, but follow the recipe:

    \b
      trainlane run few-photos data.source=my-photos train.epochs=10

    docs/settings.md lists the keys.
    """
    began = time.monotonic()
    result = client.run(recipe, overrides or (), workspace=workspace, name=name)
    folder = find_run(result.name, workspace)
    minutes, seconds = divmod(round(time.monotonic() - began), 60)
    took = f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    typer.secho(f"\n{result.name} {result.status} in {took}", bold=True)
    resumed = f", continued from step {result.resumed_from_step:,}" if result.resumed_from_step else ""
    steps = f"{console.count(result.steps, 'step')} on " if result.steps else ""
    published = result.gate.published if result.gate else None
    rows = {
        "evaluation": _headline(result),
        "training": f"{steps}{console.count(result.world_size, 'rank')}{resumed}",
        "exported": result.exported_step not in (None, result.steps) and f"step {result.exported_step:,}, the best",
        "model": folder.model,
        "published": published and f"{folder.workspace.root / published}{superseded(folder.workspace, published)}",
        "report": folder.report.exists() and folder.report,
        "result": folder.result,
        "logs": folder.logs,
    }
    _print_rows(rows)


@app.command()
def evaluate(
    model: Model,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as data.source=new-photos.")
    ] = None,
    workspace: Workspace = WORKSPACE,
    as_json: Json = False,
) -> None:
    """Score a run's model, or a published one, on any data.

    It trains and publishes nothing. By default the model is scored here, on its run's evaluation split.

    \b
      trainlane evaluate photos data.source=new-photos cluster.nodes=2
    """
    result = client.evaluate(model, overrides or (), workspace=workspace)
    folder = find_run(f"{EVALUATIONS}/{result.name}", workspace)
    if as_json:
        print(json.dumps(result.evaluation, indent=2))
        typer.echo(f"  kept in {printable(folder.path)}", err=True)
        return
    typer.secho(f"\n{printable(model)}: {_headline(result)}", bold=True)
    rows = {"predictions": folder.predictions, "report": folder.report, "result": folder.result, "logs": folder.logs}
    _print_rows({"model": result.model} | {label: path for label, path in rows.items() if path.exists()})


@app.command()
def prepare(recipe: Recipe, overrides: Overrides = None, workspace: Workspace = WORKSPACE) -> None:
    """Only download and shard, and print the dataset's folder."""
    print(client.prepare(recipe, overrides or (), workspace=workspace))


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help=MODEL)],
    inputs: Annotated[list[str], typer.Argument(help="Image files, or prompts.")],
    workspace: Workspace = WORKSPACE,
    max_tokens: Annotated[int, typer.Option(help="The longest answer to a prompt.")] = MAX_TOKENS,
    as_json: Json = False,
) -> None:
    """Apply a run's model, or a published one."""
    answers = client.predict(run, inputs, workspace=workspace, max_tokens=max_tokens)
    if as_json:
        print(json.dumps(answers, indent=2))
        return
    for answer in answers:
        if "probabilities" in answer:
            chance = answer["probabilities"][answer["output"]]
            print(printable(answer["input"]), printable(answer["output"]), f"{chance:.3f}", sep="\t")
        else:
            print(printable(answer["output"], keep="\t\n"), flush=True)
        if answer.get("cut"):
            typer.secho(_CUT.format(max_tokens), fg="yellow", err=True)


@app.command()
def recipes(
    name: Annotated[str, typer.Argument(help="Print this recipe, to start your own from.")] = "",
) -> None:
    """List the shipped recipes, or print one."""
    shipped = shipped_recipes()
    if name and name not in shipped:
        raise client.InputError(f"There is no recipe '{name}'. The shipped ones are {', '.join(shipped)}.")
    if name:
        print(shipped[name].read_text(), end="")
        return
    for key, path in shipped.items():
        print(f"{key:<19} {path.read_text().splitlines()[0].removeprefix('# ')}")
