"""Commands that look after a workspace: its runs, its published models and its size."""

import dataclasses
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from trainlane import client, console
from trainlane.cli.options import WORKSPACE, AnyWorkspace, Json, Run
from trainlane.cli.tables import print_table
from trainlane.client.cleaning import clean as clean_workspace
from trainlane.escaping import printable
from trainlane.remote import address

app = typer.Typer()

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _print_json(items: Sequence[Any]) -> None:
    print(json.dumps([dataclasses.asdict(item) for item in items], indent=2, default=str))


@app.command()
def runs(workspace: AnyWorkspace = WORKSPACE, as_json: Json = False) -> None:
    """List the workspace's runs."""
    found = client.runs(workspace=workspace)
    if as_json:
        _print_json(found)
        return
    rows = [(r.name, r.status, f"{r.step:,}", _when(r.changed), console.headline(r.evaluation)) for r in found]
    print_table(
        ("NAME", "STATUS", "STEP", "CHANGED", "EVALUATION"), rows, f"There are no runs in {address.shown(workspace)}."
    )


@app.command()
def logs(
    run: Run,
    node: Annotated[int, typer.Option(help="Whose log to print.", min=0)] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    workspace: AnyWorkspace = WORKSPACE,
) -> None:
    """Print a node's log from each of a run's attempts."""
    for line in client.logs(run, node=node, follow=follow, workspace=workspace):
        print(printable(_COLOUR.sub("", line), keep="\t\r"), flush=True)


@app.command()
def stop(run: Run, workspace: AnyWorkspace = WORKSPACE) -> None:
    """Have a run save and end. The same name continues it."""
    step = client.stop(run, workspace=workspace)
    print(f"stopped {run}" + (f"; step {step:,} is saved" if step else ""))


@app.command()
def models(workspace: AnyWorkspace = WORKSPACE, as_json: Json = False) -> None:
    """List the published models."""
    found = client.models(workspace=workspace)
    if as_json:
        _print_json(found)
        return
    rows = [
        (
            m.name,
            f"{m.version} (current)" if m.current else m.version,
            _when(m.published),
            m.run,
            "its provenance.json is damaged" if m.damaged else console.headline(m.evaluation),
        )
        for m in found
    ]
    print_table(
        ("NAME", "VERSION", "PUBLISHED", "RUN", "EVALUATION"),
        rows,
        f"Nothing is published in {address.shown(workspace)}.",
    )


@app.command()
def rollback(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A published model's name.")],
    version: Annotated[str, typer.Argument(help="Unset: the one that the current one replaced.")] = "",
    workspace: AnyWorkspace = WORKSPACE,
) -> None:
    """Make an earlier version of a published model the current one."""
    now = client.rollback(name, version, workspace=workspace)
    print(f"{now.name} is now {now.version}, from the run {now.run}")


@app.command()
def clean(
    days: Annotated[float, typer.Option(help="Keep whatever has changed within this many days.", min=0)] = 30,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
    workspace: AnyWorkspace = WORKSPACE,
) -> None:
    """Show old runs, unused datasets and outdated downloads, and remove them if you agree."""

    def confirm(offered: dict[Path, int]) -> bool:
        rows = [(console.size(size), path) for path, size in offered.items()]
        print_table(("SIZE", "FOLDER"), rows, f"Nothing is both unneeded and {days:g} days old.")
        question = f"Remove these {console.size(sum(offered.values()))}?"
        if offered and not yes and not sys.stdin.isatty():
            print("Nothing was removed. Add --yes for that.")
        return bool(offered) and (yes or (sys.stdin.isatty() and typer.confirm(question)))

    if removed := clean_workspace(confirm, days=days, workspace=workspace):
        print(f"removed {console.count(len(removed), 'folder')}")


@app.command()
def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A file or a folder, here or at pvc://CLAIM/PATH.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The copy's name. With a / at its end, its folder.")],
) -> None:
    """Copy to or from a PVC. Repeat it to go on after an interruption."""
    made = client.cp(source, target)
    had = f"; {console.size(made.bytes - made.transferred)} was there already" if made.transferred < made.bytes else ""
    print(f"copied {console.count(made.files, 'file')} ({console.size(made.bytes)}) to {printable(made.target)}{had}")
