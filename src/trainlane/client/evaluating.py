"""Scores a trained model on any data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainlane import console, host
from trainlane.client.display import output_shown_on_stderr, shown_on_stderr
from trainlane.client.request import Overrides, in_workspace, override_items
from trainlane.data.sources import credentials
from trainlane.errors import Detached, InputError, RunConflict, explain
from trainlane.launch import registry
from trainlane.redaction import redact
from trainlane.settings import Settings, dump
from trainlane.stages import evaluation_job, results
from trainlane.stages.evaluation_plan import EvaluationPlan, plan_evaluation
from trainlane.stages.finding import find_model
from trainlane.stages.step import claim
from trainlane.workspace import RunFolder, Workspace, activity
from trainlane.workspace.files import files_in, key_of, lock, remove, stamp_of, write_text
from trainlane.workspace.layout import EVALUATIONS, new_name
from trainlane.workspace.records import Plan, Result


def _folder_for(plan: EvaluationPlan, space: Workspace, request: str) -> RunFolder:
    """The same request attaches to a job that it has left behind, instead of paying for a second."""
    for run in space.evaluations():
        with contextlib.suppress(InputError):
            if Plan.load(run.plan).owner == request and activity.status(run) == "unattended":
                return run
    return RunFolder(space.root / EVALUATIONS / new_name(f"{plan.model.name.replace('/', '-').lstrip('.')[:50]}-"))


@contextlib.contextmanager
def _recorded(run: RunFolder, settings: Settings, request: str) -> Iterator[None]:
    """Keep the folder as a run's, for `runs`, `logs`, `stop`, `report` and `clean`."""
    with claim(run, wait=1):
        try:
            with lock(run.workspace.planning_lock):
                Plan(owner=request, settings=settings.model_dump(mode="json")).save(run.plan)
            run.stop_request.unlink(missing_ok=True)
            run.stopped.unlink(missing_ok=True)
            write_text(run.settings, dump(settings))
            run.logs.mkdir(exist_ok=True)
            with output_shown_on_stderr(run.pipeline_log):
                yield
        except (RunConflict, Detached):
            raise
        except Exception as error:
            if run.state().attempts or any(run.submission.parent.glob("*.log")):
                results.write_failure(run, str(explain(error) or redact(repr(error))))
            else:  # no job has left a log to keep
                remove(run.path)
            raise


@in_workspace()
def evaluate(model: str | Path, overrides: Overrides = (), *, workspace: str | Path = "workspace") -> Result:
    """Score a run's model, or a published one. Nothing is trained or published, and the model is left as it is.

    Args:
        model: A run or a published model: `NAME`, `runs/NAME`, `models/NAME`, `NAME/VERSION`, or a folder.
        overrides: Settings for the data, the metrics and the machines: a mapping such as `{"data.source": "new"}`,
            or `key=value` items. Without any, the model is scored here, on its run's evaluation split.
        workspace: The folder for downloads, datasets, runs and published models.

    Returns:
        What `evaluations/NAME/result.json` holds, where NAME is its `name`. The figures are in its `evaluation`.

    Raises:
        InputError: The model is missing, damaged or a script's, or a setting or the data does not fit it.
        TrainlaneError: The job failed, or was stopped.
    """
    space = Workspace.at(workspace)
    with host.interruptible(), shown_on_stderr():
        console.step("plan")
        found = find_model(model, workspace)
        plan = plan_evaluation(found, override_items(overrides), space)
        request = key_of(str(found.folder), stamp_of(found.folder, files_in(found.folder)), dump(plan.settings))
        run = _folder_for(plan, space, request)
        settings = registry.resolve(plan.settings, run)
        console.note(f"evaluation {run.name}: {found.name} on {console.count(settings.cluster.world_size, 'rank')}")
    with host.interruptible(), credentials.provided(plan.variables), _recorded(run, settings, request):
        return evaluation_job.evaluate(plan, settings, run)
