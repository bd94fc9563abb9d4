"""Commands that look at machines and at runs."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from trainlane import console
from trainlane.cli import estimate
from trainlane.cli.options import WORKSPACE, AnyWorkspace, Json, Overrides, Recipe, Run, Workspace
from trainlane.client import inspect
from trainlane.errors import TrainlaneError
from trainlane.stages.doctor import Diagnosis
from trainlane.workspace.observations import merged

app = typer.Typer()
app.add_typer(estimate.app)

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def _show(diagnosis: Diagnosis) -> None:
    for where, finding in reversed(merged(diagnosis.findings)):  # the gravest last, where the eye is
        level = typer.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        where = f" ({where})" if where and len(diagnosis.environments) > 1 else ""
        text = f"{finding.message}{where}" + (f"\nfix: {finding.fix}" if finding.fix else "")
        typer.echo(level + text.replace("\n", "\n" + " " * 8))
    if diagnosis.environment:
        print("\nThe ranks" + (" of node 0" if len(diagnosis.environments) > 1 else "") + " would get:")
    for name, value in diagnosis.environment.items():
        print(f"  {name}={shlex.quote(value)}")


@app.command()
def doctor(
    recipe: Recipe,
    overrides: Overrides = None,
    workspace: Workspace = WORKSPACE,
    here: Annotated[bool, typer.Option("--here", help="Check only this machine, and start no job.")] = False,
    sysfs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder that stands for /sys. Implies --here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the nodes, fabric and workspace, without training."""
    diagnosis = inspect.doctor(recipe, overrides or (), workspace=workspace, here=here, sysfs=sysfs)
    if as_json:
        print(diagnosis.model_dump_json(indent=2))
    else:
        _show(diagnosis)
    if not diagnosis.is_healthy:
        errors = sum(finding.level == "error" for _, finding in merged(diagnosis.findings))
        raise TrainlaneError(f"{console.count(errors, 'check')} failed, so a job would not start.")


@app.command()
def report(
    run: Run,
    workspace: AnyWorkspace = WORKSPACE,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Unset: report.html in the run, or here for a PVC.")
    ] = None,
) -> None:
    """Print a run's verdict, and write its report again."""
    page = inspect.report(run, workspace=workspace, output=output)
    print(f"{page}\n\n{page.path}")


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Runs' names, or their folders.")],
    workspace: AnyWorkspace = WORKSPACE,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write a page with curves.")] = None,
) -> None:
    """Set runs side by side."""
    page = inspect.compare(runs, workspace=workspace, output=output)
    print(f"{page}\n\n{page.path}" if page.path else page)
