"""Commands for a model's server."""

import dataclasses
import json
from typing import Annotated

import typer

from trainlane import client
from trainlane.cli.options import WORKSPACE, AnyWorkspace, Json, Model
from trainlane.errors import TrainlaneError
from trainlane.escaping import printable

app = typer.Typer()


@app.command()
def deploy(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A published model: NAME, or NAME/VERSION.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as cluster.runtime=kserve-ovms."),
    ] = None,
    workspace: AnyWorkspace = WORKSPACE,
) -> None:
    """Print a KServe InferenceService for a published version."""
    print(client.deploy(model, overrides or (), workspace=workspace), end="")


@app.command()
def verify(
    model: Model,
    url: Annotated[str, typer.Option(help="An Open Inference or OpenAI-compatible server.")],
    name: Annotated[str, typer.Option(help="The model's name there. Unset: deploy's, or the only one.")] = "",
    workspace: AnyWorkspace = WORKSPACE,
    as_json: Json = False,
) -> None:
    """Check that a server answers as the model does.

    A bearer token is taken from TRAINLANE_ENDPOINT_TOKEN.
    """
    found = client.verify(model, url, name=name, workspace=workspace)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    if not found.passed:
        raise TrainlaneError(found.message)
    if not as_json:
        print(printable(found.message))
