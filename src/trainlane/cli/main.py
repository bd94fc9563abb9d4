"""Puts the commands together. This is the one place where errors become exit codes."""

import sys
from typing import Annotated

import typer

from trainlane import __version__, host
from trainlane.cli import cluster, here, inspect, migrate, server, serving, workspace
from trainlane.data.text import tokenizer
from trainlane.errors import explain

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(here.app)
app.add_typer(server.app)
app.add_typer(cluster.app)
app.add_typer(workspace.app)
app.add_typer(inspect.app)
app.add_typer(serving.app)
app.add_typer(migrate.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trainlane {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From raw data to an evaluated model, on a laptop or on many GPU nodes.

    Exit codes: 0 done, 1 the run failed, 2 bad settings or input, 3 the gate refused the model.
    """


def main() -> None:
    tokenizer.load_without_torch()
    try:
        with host.interruptible():
            app(prog_name="trainlane")
    except Exception as error:
        if not (known := explain(error)):
            raise
        typer.echo(typer.style("error: ", fg="red", bold=True) + str(known), err=True)
        sys.exit(known.exit_code)
