"""An evaluation of a trained model, kept in a folder as a run is."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainlane import console
from trainlane.data.sources import credentials
from trainlane.errors import Detached, InputError, RunConflict, explain
from trainlane.launch import registry
from trainlane.redaction import redact
from trainlane.settings import Settings, dump
from trainlane.stages import evaluation_job, results
from trainlane.stages.evaluation_plan import EvaluationPlan, plan_evaluation
from trainlane.stages.step import claim
from trainlane.stages.trained_model import TrainedModel
from trainlane.workspace import RunFolder, Workspace, activity
from trainlane.workspace.files import files_in, key_of, lock, remove, stamp_of, write_text
from trainlane.workspace.layout import EVALUATIONS, new_name
from trainlane.workspace.records import Plan, Result


@dataclass(frozen=True)
class Evaluation:
    plan: EvaluationPlan
    request: str
    run: RunFolder
    settings: Settings  # the plan's, as its launcher has resolved them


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
            yield
        except (RunConflict, Detached):
            raise
        except Exception as error:
            if run.state().attempts or any(run.submission.parent.glob("*.log")):
                results.write_failure(run, str(explain(error) or redact(repr(error))))
            else:  # no job has left a log to keep
                remove(run.path)
            raise


def planned(model: TrainedModel, overrides: Sequence[str], space: Workspace) -> Evaluation:
    plan = plan_evaluation(model, overrides, space)
    request = key_of(str(model.folder), stamp_of(model.folder, files_in(model.folder)), dump(plan.settings))
    run = _folder_for(plan, space, request)
    settings = registry.resolve(plan.settings, run)
    console.note(f"evaluation {run.name}: {model.name} on {console.count(settings.cluster.world_size, 'rank')}")
    return Evaluation(plan, request, run, settings)


def scored(
    evaluation: Evaluation, logged: Callable[[Path], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
) -> Result:
    """`logged` is given the file for the output."""
    plan, run, settings = evaluation.plan, evaluation.run, evaluation.settings
    with credentials.provided(plan.variables), _recorded(run, settings, evaluation.request), logged(run.pipeline_log):
        return evaluation_job.evaluate(plan, settings, run)
