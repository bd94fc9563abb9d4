"""Merges and checks the settings and claims the run's folder, so that a typo fails before any download."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from trainlane import console
from trainlane.data.sources import credentials, is_remote
from trainlane.escaping import KFP_SYNTAX
from trainlane.evaluation import best
from trainlane.launch import registry
from trainlane.settings import Settings, dump, load
from trainlane.settings.load import find_recipe
from trainlane.settings.text import split_overrides
from trainlane.stages import adapters, continuation, eval_settings, gate, sizing, stored, tracking
from trainlane.stages.download import secrets_of
from trainlane.stages.locate import locate
from trainlane.stages.pointers import Ticket
from trainlane.stages.step import claim, reporting
from trainlane.workspace import RunFolder, Workspace, requirements
from trainlane.workspace.files import lock, write_text
from trainlane.workspace.layout import new_name
from trainlane.workspace.records import Plan

# The run form's typed parameters, and the settings that they stand for.
FORM = {
    "dataset": "data.source",
    "model": "model.name",
    "nodes": "cluster.nodes",
    "procs_per_node": "cluster.procs_per_node",
    "accelerator": "cluster.accelerator",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "learning_rate": "train.learning_rate",
}
_QUOTED = "quoted/"  # no run's name holds a slash


def name_parameter(name: str) -> str:
    """A run's name in a form that KFP leaves as it is."""
    return _QUOTED + quote(name) if KFP_SYNTAX.search(name) else name


def plan(recipe: str, overrides: str, name: str, form: Mapping[str, Any]) -> str:
    """Gives the ticket that the other steps present."""
    with reporting("plan"):
        return plan_run(Workspace.of_step(), recipe, overrides, name, form).as_parameter()


def plan_run(workspace: Workspace, recipe: str, overrides: str, name: str, form: Mapping[str, Any]) -> Ticket:
    folders = [workspace.root]
    given = {FORM[key]: value for key, value in form.items() if value}  # KFP has no way to say "unset"
    settings = load(recipe, split_overrides(overrides), given, folders)
    credentials.refuse_secrets(settings)
    recipe_file = find_recipe(recipe, folders)
    settings = locate(settings, workspace, [*folders, *([recipe_file.parent] if recipe_file else [])])
    settings = gate.settled(settings, recipe_file)
    best.check(settings)
    name = unquote(name.removeprefix(_QUOTED)) if name.startswith(_QUOTED) else name
    run = workspace.run(run_name(name, recipe_file))
    requirements.check(workspace.root, needs_links=bool(settings.gate.metric))
    settings = registry.resolve(settings, run)
    tracking.check(settings)
    if settings.model.weights and not is_remote(settings.model.weights):
        stored.check(workspace, workspace.root / settings.model.weights)  # damage would pass for another model
    with secrets_of(settings, settings.model.secret):
        settings = settings.spec.preparation.check_model(adapters.settled(settings, workspace), workspace)
        if not _is_queued_with(run, settings):
            settings = sizing.sized(settings, workspace, folders)
        eval_settings.fetch_lm_eval(settings, workspace)
    if run.submission.exists():  # asking a scheduler may take long, so other runs must not wait for it
        with claim(run, wait=1):
            for delegate in registry.DELEGATES.values():  # the run may be moving to another launcher
                delegate.admit(run, settings)
    with lock(workspace.planning_lock), claim(run, wait=1):
        continuation.check_settings(run, settings)
        ticket = Ticket(name=run.name, owner=secrets.token_hex(8))
        Plan(owner=ticket.owner, settings=settings.model_dump(mode="json")).save(run.plan)
        run.stop_request.unlink(missing_ok=True)
        run.stopped.unlink(missing_ok=True)
        if not run.has_progress():
            write_text(run.settings, dump(settings))
    cluster = settings.cluster
    processes = console.count(cluster.procs_per_node or 1, "process", "processes")
    script = settings.train.script
    what = " ".join(script[: 2 if script[:1] == ["-m"] else 1]) or settings.model.name or settings.task
    console.note(f"run {run.name}: {what} on {console.count(cluster.nodes, 'node')} x {processes}")
    return ticket


def _is_queued_with(run: RunFolder, settings: Settings) -> bool:
    """Such a job is attached to as it is, though the release that submitted it sized no memory."""
    earlier = Plan.peek(run.plan) if run.submission.exists() else None
    return earlier is not None and Settings.model_validate(earlier.settings) == settings


def run_name(name: str, recipe_file: Path | None) -> str:
    """A name that is empty, or ends in `*`, is completed to a new one each time."""
    if name and not name.endswith("*"):
        return name
    return new_name(name[:-1] or f"{recipe_file.stem.lstrip('.') if recipe_file else 'run'}-")
