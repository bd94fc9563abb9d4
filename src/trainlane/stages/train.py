"""Has the nodes train the model, unless they already have. The same job evaluates its export."""

from pathlib import Path

from trainlane import console
from trainlane.errors import InputError, RunConflict, TrainlaneError
from trainlane.evaluation.best import History
from trainlane.launch.base import is_same_work
from trainlane.launch.registry import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.report import inputs
from trainlane.settings import Settings, dump
from trainlane.settings.sections.train import Train
from trainlane.stages import (
    continuation,
    current_model,
    eval_settings,
    own_code,
    results,
    script_output,
    stored,
    tracking,
)
from trainlane.stages.pointers import DatasetPointer, Downloads, ModelPointer
from trainlane.stages.step import Step, step
from trainlane.workspace import RunFolder, activity, digests
from trainlane.workspace.files import write_text
from trainlane.workspace.records import JobSpec, Outcome, Result, ResumeFingerprint

_FEW_STEPS = 10


def train(ticket: str, downloads: str, data: DatasetPointer) -> ModelPointer:
    with step("train", ticket) as current, tracking.following(current.run, current.settings):
        return train_model(current, Downloads.model_validate_json(downloads), data)


def train_model(current: Step, fetched: Downloads, data: DatasetPointer) -> ModelPointer:
    run, settings = current.run, current.settings
    basis = continuation.check(run, settings, data.digest, fetched.base_model_digest, Path(fetched.adapter).name)
    _keep_to_one_trainer(run, settings)
    _note(run, model_files=stored.recorded_files(run))
    spec = JobSpec(
        stage="train",
        settings=settings.model_dump(mode="json"),
        dataset=data.path,
        base_model=fetched.base_model,
        adapter=fetched.adapter,
        global_batch=basis.global_batch,
        then_evaluate=not settings.train.script,
    )
    if settings.train.script:
        steps = _by_script(run, settings, spec, basis)
    else:
        steps = _by_loop(run, settings, spec, basis, data)
    return ModelPointer(path=current.workspace.portable(run.model), base_model=fetched.base_model, steps=steps)


def _last_training(run: RunFolder) -> Settings | None:
    attempts = [attempt for attempt in run.state().attempts if attempt.stage == "train"]
    spec = JobSpec.peek(run.attempt(attempts[-1].name).spec) if attempts else None
    return Settings.model_validate(spec.settings) if spec else None


def _keep_to_one_trainer(run: RunFolder, settings: Settings) -> None:
    last = _last_training(run)
    if last and run.has_progress() and bool(last.train.script) != bool(settings.train.script):
        was = "a script" if last.train.script else "our loop, without train.script"
        raise RunConflict(f"The run {run.name} was trained by {was}, and cannot change that. Choose another name.")


def _refresh(run: RunFolder, settings: Settings) -> None:
    """Fixing one's code and continuing is the usual thing, so a change is allowed, but never unmentioned."""
    write_text(run.settings, dump(settings))
    if eval_settings.have_changed(settings, run):
        _note(run, evaluated_by=None)
    if not own_code.is_outdated(settings, run):
        return
    if run.code.exists() and activity.open_launcher(run):
        console.warn("your code has changed, but the run's open job keeps the earlier code; `trainlane stop` ends it")
        return
    if not settings.has_own_code:  # it holds only metrics
        _note(run, evaluated_by=None)
    elif run.has_progress():
        console.warn("your code has changed; the run continues from what the earlier code left")
        _note(run, trained_steps=None)
    own_code.copy(settings, run)


def _note(run: RunFolder, **changes: object) -> None:
    state = run.state()
    if (changed := state.model_copy(update=changes)) != state:  # a Slurm job that we attach to writes this too
        run.save_state(changed)


def reopen(run: RunFolder, basis: ResumeFingerprint) -> None:
    """Record that training is about to begin, which outdates any result."""
    for path in (run.result, run.predictions, run.test_predictions, run.current_predictions):
        path.unlink(missing_ok=True)
    _note(run, basis=basis, trained_steps=None, exported_step=None, evaluated_by=None)


def _damage(run: RunFolder) -> str:
    return digests.damage(run.model, run.state().model_files or {})


def _by_loop(run: RunFolder, settings: Settings, spec: JobSpec, basis: ResumeFingerprint, data: DatasetPointer) -> int:
    """Gives the step that is exported."""
    per_epoch = -(-data.train_samples // basis.global_batch)
    total = settings.train.total_steps(per_epoch)
    if (reached := max([*run.checkpoint_steps(), run.state().trained_steps or 0])) > total:
        raise RunConflict(
            f"The run {run.name} has already reached step {reached:,}, and these settings end at {total:,}. "
            "Raise train.epochs or train.max_steps, or choose another name."
        )
    _refresh(run, settings)
    if (earlier := Result.peek(run.result)) and earlier.steps == reached:  # version 0.1 kept it only there
        results.log_evaluation(run, earlier.exported_step or reached, earlier.evaluation)
    if not _is_under_way(run, spec):
        if exported := _still_exported(run, settings, total):
            if settings.gate.metric and run.state().model_files is None:  # nothing shows that it is what was scored
                _note(run, evaluated_by=None)
            return exported
        _warn_if_short(settings.train, total, per_epoch)
        reopen(run, basis)
    spec.then_score = current_model.job_in_advance(run, settings, data, spec.base_model, basis.base_model_digest)
    return _train(run, settings, spec)


def _is_under_way(run: RunFolder, spec: JobSpec) -> bool:
    """Whether an earlier step has left a job at this very work. It may be evaluating by now, or even be done."""
    if not activity.open_launcher(run):
        return False
    if run.submission.exists():
        return is_same_work(JobSpec.peek(run.submission.with_name("job.json")), spec)
    return is_same_work(JobSpec.peek(run.attempt(run.state().attempts[-1].name).spec), spec)


def _train(run: RunFolder, settings: Settings, spec: JobSpec) -> int:
    try:
        attempt, outcome = run_job(launcher_for(settings), run, spec)
    except TrainlaneError:
        if run.state().trained_steps:
            console.note(f"the model is trained, and is in {run.model}; only its evaluation is left to do")
        raise
    if outcome.step:  # or else a later attempt has only evaluated
        _note(run, trained_steps=outcome.step, exported_step=outcome.exported_step, model_files=outcome.model_files)
    if outcome.evaluation:  # a job that an earlier release queued has none
        _note(run, evaluated_by=attempt.name)
    inputs.note_if_limiting(run)
    state = run.state()
    return state.exported_step or state.trained_steps or 0


def _warn_if_short(train: Train, total: int, per_epoch: int) -> None:
    if total < _FEW_STEPS and not train.max_steps:
        console.warn(f"this makes only {console.count(total, 'step')}, which is seldom enough; raise train.epochs")
    if train.needs_best_step and min(filter(None, (train.eval_steps, train.eval_epochs * per_epoch))) >= total:
        console.warn(
            f"no step before the last, {total:,}, is due for evaluation, so none can be found better; "
            "set train.eval_steps to less"
        )


def _still_exported(run: RunFolder, settings: Settings, total: int) -> int | None:
    """The step of the run's model, if training is finished and that model is what these settings ask for."""
    state, train = run.state(), settings.train
    if not (last := state.trained_steps) or not run.model.exists():
        return None
    reason = History(run.metric_rows(), settings).reason_to_stop(last) if last < total else ""
    if last < total and not reason:
        return None
    exported, kept = state.exported_step or last, run.checkpoint_steps()
    if not _is_chosen(run, train, is_last=exported == last):
        if not kept or (train.export == "last" and last not in kept):
            raise InputError(
                f"The run {run.name} cannot export its {train.export} step, as the checkpoint is gone. Its model is of "
                f"step {exported:,}: restore train.export and train.best_metric to keep that, or choose another name."
            )
        return None
    if missing := [name for name in settings.export.formats if not _has_format(run, name)]:
        if exported not in kept:
            raise InputError(
                f"The run {run.name} cannot export {missing[0]}, as the checkpoint of its model is gone. "
                f"Remove export.formats, or remove {run.model} to train again."
            )
        console.note(f"exporting the model again from its checkpoint, now also as {missing[0]}")
        return None
    if problem := _damage(run):
        if exported not in kept:
            raise InputError(
                f"The model of the run {run.name} is damaged: {problem}. Its {train.export} checkpoint is gone too, so "
                f"restore the file, or remove {run.model} to train again."
            )
        console.warn(f"exporting the model again from its checkpoint, because {problem}")
        return None
    which = f"; step {exported:,} is exported" if train.needs_best_step else ""
    console.note(f"already trained for {console.count(last, 'step')}{which}")
    if reason:
        console.note(f"it stopped early, as {reason}; raise train.early_stopping_patience to train on")
    return exported


def _has_format(run: RunFolder, name: str) -> bool:
    return any(file.startswith(f"{name}/") for file in run.state().model_files or ())


def _is_chosen(run: RunFolder, train: Train, *, is_last: bool) -> bool:
    """Whether the run's model was chosen as these settings would choose it."""
    if train.export == "last":
        return is_last
    if earlier := _last_training(run):
        return (earlier.train.export, earlier.train.best_metric) == (train.export, train.best_metric)
    return not is_last


def _by_script(run: RunFolder, settings: Settings, spec: JobSpec, basis: ResumeFingerprint) -> int:
    """Only the script knows when it is done, so it runs again after any change to what it is given."""
    earlier = run.state()
    reported = Outcome.peek(run.attempt(earlier.evaluated_by).outcome) if earlier.evaluated_by else None
    _refresh(run, settings)
    last, steps, damage = _last_training(run), run.state().trained_steps, _damage(run)
    if steps is not None and run.model.exists() and last and last.train == settings.train:
        if reported and not damage:
            console.note("the script has already run to its end")
            if earlier.model_files is None:
                _note(run, model_files=digests.of_model(run.model))
            return steps
        console.warn(f"running the script again, because {damage or 'the record of its metrics is lost'}")
    if damage:
        script_output.set_aside_changed(run, earlier.model_files or {})
    reopen(run, basis)
    _note(run, model_files=None)  # a script writes into the folder as it goes
    for folder in (run.model, run.checkpoints):
        folder.mkdir(exist_ok=True)
    before = script_output.stamp(run)
    try:
        attempt, outcome = run_job(launcher_for(settings), run, spec)
    except Exception:
        # A model's folder binds the run to its settings, which is right only once the script has kept something.
        if not any(run.model.iterdir()) and not any(run.checkpoints.iterdir()):
            run.model.rmdir()
        raise
    is_rescored = reported and (reported.evaluation != outcome.evaluation or earlier.model_files == {})
    is_stale = is_rescored and script_output.stamp(run) == before
    files = script_output.collect(run, is_stale=bool(is_stale))
    _note(run, trained_steps=outcome.step, evaluated_by=attempt.name, model_files=files)
    return outcome.step
