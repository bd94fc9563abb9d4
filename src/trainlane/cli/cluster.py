"""Commands that print or write files for a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from trainlane import client
from trainlane.cli.options import WORKSPACE, Image, Name, Overrides, Recipe, Volume, Workspace
from trainlane.launch.sriov import OPERATOR_NAMESPACE
from trainlane.workspace.layout import DEFAULT_VOLUME

app = typer.Typer()


@app.command()
def render(recipe: Recipe, overrides: Overrides = None, workspace: Workspace = WORKSPACE, name: Name = "") -> None:
    """Print the training job as it would be sent. Contacts nothing."""
    print(client.render(recipe, overrides or (), workspace=workspace, name=name), end="")


@app.command()
def compile(
    recipe: Recipe,
    overrides: Overrides = None,
    image: Image = "",
    volume: Volume = "",
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("pipeline.yaml"),
) -> None:
    """Write a pipeline file that needs no arguments."""
    print(client.compile(recipe, overrides or (), image=image, volume=volume, output=output))


@app.command()
def setup(
    namespace: Annotated[str, typer.Option(help="Unset: that of `kubectl apply`.")] = "",
    volume: Annotated[str, typer.Option(help="The PVC's name.")] = DEFAULT_VOLUME,
    size: Annotated[str, typer.Option(help="The PVC's size.")] = "200Gi",
    storage_class: Annotated[str, typer.Option(help="A class that offers the access mode.")] = "",
    service_account: Annotated[
        list[str] | None,
        typer.Option(
            help="The account that runs steps, such as pipeline-runner-dspa. Repeatable. "
            "Unset: a new one, trainlane, which suits only `trainlane run` in a pod."
        ),
    ] = None,
    secret: Annotated[list[str] | None, typer.Option(help="A secret that steps may read. Repeatable.")] = None,
    trainjob: Annotated[bool, typer.Option("--trainjob", help="Add a TrainingRuntime, for Kubeflow Trainer.")] = False,
    sriov: Annotated[
        list[str] | None,
        typer.Option(metavar="PORT=SUBNET[,vlan=N]", help="Add a node policy and a network for a port. Repeatable."),
    ] = None,
    sriov_namespace: Annotated[str, typer.Option(help="The SR-IOV operator's namespace.")] = OPERATOR_NAMESPACE,
    sriov_functions: Annotated[int, typer.Option(help="Virtual functions for each port.", min=1)] = 8,
    mtu: Annotated[int, typer.Option(help="The ports' MTU.", min=1280, max=9216)] = 9000,
    shell_image: Annotated[
        str, typer.Option(help="For the Job that makes a new PVC writable: any image that has sh and runs as root.")
    ] = "busybox",
    image: Annotated[str, typer.Option(help="The Trainlane image, for pvc:// paths. It is noted on the PVC.")] = "",
    access_mode: Annotated[str, typer.Option(help="Or ReadWriteOnce, which allows only one node.")] = "ReadWriteMany",
) -> None:
    """Print the PVC, the Job that prepares it, and the Role and binding that a namespace needs."""
    text = client.setup(
        namespace=namespace,
        volume=volume,
        size=size,
        storage_class=storage_class,
        service_accounts=service_account or (),
        secrets=secret or (),
        trainjob=trainjob,
        sriov=sriov or (),
        sriov_namespace=sriov_namespace,
        sriov_functions=sriov_functions,
        mtu=mtu,
        shell_image=shell_image,
        image=image,
        access_mode=access_mode,
    )
    print(text, end="")
