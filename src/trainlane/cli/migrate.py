"""The command for those who come with a manifest."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command("import")
def import_manifest(file: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A PyTorchJob's manifest.")]) -> None:
    """Print a hand-written PyTorchJob as a recipe, and list all that differs when the recipe is rendered."""
    from trainlane.compat import manifest  # the other commands need not wait for its imports

    imported = manifest.convert(file)
    print(imported.recipe, end="")
    for note in imported.notes:
        typer.echo(f"note: {note}", err=True)
