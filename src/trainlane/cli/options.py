"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A shipped recipe's name, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.epochs=3.")
]
Workspace = Annotated[Path, typer.Option(help="The folder for downloads, datasets and runs.")]
AnyWorkspace = Annotated[Path, typer.Option(help="The folder for downloads, datasets and runs, or pvc://CLAIM.")]
MODEL = "A run or a published model: NAME, runs/NAME, models/NAME or NAME/VERSION."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL)]
Name = Annotated[str, typer.Option(help="The run's name. The same name again continues that run.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or its folder.")]
Image = Annotated[str, typer.Option(help="The Trainlane image. Unset: cluster.image.")]
Volume = Annotated[str, typer.Option(help="The workspace's PVC. Unset: cluster.volume, else trainlane.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

WORKSPACE = Path("workspace")
