"""Commands that talk to a pipeline server."""

import dataclasses
import json
from typing import Annotated

import typer

from trainlane import client
from trainlane.cli.options import Image, Json, Name, Overrides, Recipe, Volume
from trainlane.cli.tables import print_table
from trainlane.client.connection import TOKEN_VARIABLE

app = typer.Typer()
schedule = typer.Typer(no_args_is_help=True, help="Create, list, pause and delete recurring runs.")
app.add_typer(schedule, name="schedule")

Endpoint = Annotated[str, typer.Option(help="The pipeline server. Unset: KF_PIPELINES_ENDPOINT, or the workbench's.")]
Token = Annotated[str, typer.Option(help=f"A bearer token. Unset: {TOKEN_VARIABLE}, or the workbench's.")]
CaBundle = Annotated[str, typer.Option(help="A file with the certificates to trust.")]
Namespace = Annotated[str, typer.Option(help="Your namespace on a multi-user server. Unset: this pod's.")]
Experiment = Annotated[str, typer.Option(help="The KFP experiment. It is created if it is missing.")]
Account = Annotated[str, typer.Option(help="The steps' service account. Unset: the server's choice.")]
Which = Annotated[str, typer.Argument(metavar="SCHEDULE", help="A schedule's name or id.")]


@app.command()
def submit(
    recipe: Recipe,
    overrides: Overrides = None,
    image: Image = "",
    volume: Volume = "",
    name: Name = "",
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run, and exit as its failed step did.")] = False,
    experiment: Experiment = "trainlane",
    service_account: Account = "",
    endpoint: Endpoint = "",
    token: Token = "",
    ca_bundle: CaBundle = "",
    namespace: Namespace = "",
) -> None:
    """Start a run on a pipeline server, and print its URL."""
    run = client.Server(endpoint, token=token, ca_bundle=ca_bundle, namespace=namespace).submit(
        recipe,
        overrides or (),
        image=image,
        volume=volume,
        name=name,
        experiment=experiment,
        service_account=service_account,
    )
    print(f"submitted {run.name}\n{run.url}", flush=True)
    if wait:
        run.wait()
        print(f"{run.name} succeeded")


@schedule.command()
def create(
    recipe: Recipe,
    cron: Annotated[str, typer.Option(help="When, in the server's time zone, such as '0 2 * * *'.")],
    name: Annotated[str, typer.Option(help="The schedule's name, and the start of each run's.")],
    overrides: Overrides = None,
    image: Image = "",
    volume: Volume = "",
    experiment: Experiment = "trainlane",
    service_account: Account = "",
    endpoint: Endpoint = "",
    token: Token = "",
    ca_bundle: CaBundle = "",
    namespace: Namespace = "",
) -> None:
    """Run a recipe again and again."""
    made = client.Server(endpoint, token=token, ca_bundle=ca_bundle, namespace=namespace).schedule(
        recipe,
        overrides or (),
        cron=cron,
        name=name,
        image=image,
        volume=volume,
        experiment=experiment,
        service_account=service_account,
    )
    print(f"scheduled {made.name}\n{made.url}")


@schedule.command("list")
def list_schedules(
    endpoint: Endpoint = "",
    token: Token = "",
    ca_bundle: CaBundle = "",
    namespace: Namespace = "",
    as_json: Json = False,
) -> None:
    """List the server's schedules."""
    found = client.Server(endpoint, token=token, ca_bundle=ca_bundle, namespace=namespace).schedules()
    if as_json:
        print(json.dumps([dataclasses.asdict(item) for item in found], indent=2))
        return
    rows = [(item.name, item.cron, "enabled" if item.enabled else "paused", item.id) for item in found]
    print_table(("NAME", "CRON (SECONDS FIRST)", "STATE", "ID"), rows, "There are no schedules.")


def _add_change(action: str, done: str, help: str) -> None:
    @schedule.command(action, help=help)
    def change(
        which: Which, endpoint: Endpoint = "", token: Token = "", ca_bundle: CaBundle = "", namespace: Namespace = ""
    ) -> None:
        getattr(client.Server(endpoint, token=token, ca_bundle=ca_bundle, namespace=namespace), action)(which)
        print(f"{done} {which}")


_add_change("pause", "paused", "Start no more runs until it is resumed.")
_add_change("resume", "resumed", "Start runs again.")
_add_change("delete", "deleted", "Remove a schedule. Its runs' folders stay.")
