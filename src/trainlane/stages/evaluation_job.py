"""`trainlane evaluate`: scores a trained model as a job, whose folder is laid out as a run's."""

import math
import shutil
import threading

from trainlane import console
from trainlane.data.shards import store
from trainlane.errors import InputError
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.report import learning
from trainlane.settings import Settings
from trainlane.stages import eval_settings, evaluation_data, own_code, results, stored
from trainlane.stages.download import secrets_of
from trainlane.stages.evaluate import announce
from trainlane.stages.evaluation_plan import EvaluationPlan
from trainlane.stages.step import stoppable
from trainlane.stages.trained_model import TrainedModel
from trainlane.workspace import RunFolder
from trainlane.workspace.files import files_in, stamp_of
from trainlane.workspace.records import DatasetUse, JobSpec, Result


def evaluate(plan: EvaluationPlan, settings: Settings, run: RunFolder) -> Result:
    """`settings` are the plan's, as its launcher has resolved them."""
    _check_visible(plan.model, settings, run)
    _copy_code(plan, run)
    with stoppable(run, at_any_time=threading.current_thread() is threading.main_thread()):  # it takes a signal
        base = _base_model(plan.model, settings, run)
        with secrets_of(settings, settings.model.secret):
            eval_settings.fetch_lm_eval(settings, run.workspace)
        dataset = plan.dataset or evaluation_data.prepare(plan, settings, run.workspace, base)
    return _score(plan.model, settings, run, dataset, base)


def _copy_code(plan: EvaluationPlan, run: RunFolder) -> None:
    """The nodes get a copy, since importing a module writes beside it."""
    if plan.code is None and plan.settings.train.code:
        own_code.copy(plan.settings, run)
    for name, path in (plan.code or {}).items():
        (run.code / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, run.code / name)


def _base_model(model: TrainedModel, settings: Settings, run: RunFolder) -> str:
    """What the model started from, where it needs that. Our own image models do not."""
    spec, home = settings.spec, model.workspace
    if not model.base_model or (spec.can_predict and not spec.has_base_model):
        return ""
    path = home.root / model.base_model
    is_longer = settings.data.max_seq_length > Settings.model_validate(model.settings).data.max_seq_length
    if path.exists() and path.is_relative_to(home.downloads) and not is_longer:  # fetching checks the context
        stored.check_base_model(home, path)
        return run.workspace.portable(path)
    with secrets_of(settings, settings.model.secret):
        try:
            found = spec.preparation.download_model(settings, home)
        except InputError as error:
            raise InputError(f"{model.name} needs the model that it started from. {error}") from None
    if found is None or model.base_model_digest not in ("", found.digest):
        raise InputError(f"{path} has changed since {model.name} was trained from it. Restore it.")
    return run.workspace.portable(found.path)


def _check_visible(model: TrainedModel, settings: Settings, run: RunFolder) -> None:
    is_in_container = settings.cluster.image and settings.cluster.launcher != "local"
    if is_in_container and not model.folder.is_relative_to(run.workspace.root):
        raise InputError(
            f"The nodes see the workspace {run.workspace.root}, and {model.folder} is not in it. "
            "Copy it there, or give its own workspace as --workspace."
        )


def _score(model: TrainedModel, settings: Settings, run: RunFolder, dataset: store.Dataset, base: str) -> Result:
    workspace, manifest, trained = run.workspace, dataset.manifest, model.manifest()
    is_own_data = manifest.digest == model.dataset_digest
    spec = JobSpec(
        stage="evaluate",
        settings=settings.model_dump(mode="json"),
        dataset=workspace.portable(dataset.path),
        base_model=base,
        model=workspace.portable(model.folder),
        classes=model.known_classes(),
        trained_details=trained.details if trained else {},
    )
    console.step("evaluate")
    evaluation_data.check_classes(dataset, spec.classes, settings)
    if not is_own_data and not trained and manifest.classes and not settings.spec.can_predict:
        console.warn(f"the dataset of {model.name} is gone, so nothing checks that these images are sized as those")
    seen = 0 if is_own_data else evaluation_data.trained_samples(dataset.path, model, settings)
    files = list(files_in(model.folder))
    before = stamp_of(model.folder, files)
    attempt, outcome = run_job(launcher_for(settings), run, spec)
    if stamp_of(model.folder, files) != before:
        raise InputError(f"{model.folder} changed while it was being scored. Evaluate it when its run has ended.")
    if attempt.predictions.exists():
        attempt.predictions.replace(run.predictions)
    if outcome.evaluation.get("loss") == math.inf:  # for a class that the model does not know
        del outcome.evaluation["loss"]
    if seen:
        outcome.evaluation["trained_on"] = seen
    result = results.write(
        run,
        status="succeeded",
        dataset=DatasetUse(path=str(dataset.path), reused=dataset.reused, digest=manifest.digest),
        model=str(model.folder),
        evaluation=outcome.evaluation,
    )
    announce(outcome)
    if warning := learning.sanity_warning(outcome.evaluation):
        console.warn(warning)
    return result
