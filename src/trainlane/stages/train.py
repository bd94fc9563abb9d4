"""Has the nodes train the model, unless they already have."""

from trainlane import console
from trainlane.errors import RunConflict
from trainlane.launch.choose import launcher_for
from trainlane.launch.restarts import run_job
from trainlane.settings import dump
from trainlane.stages import continuation
from trainlane.stages.pointers import DatasetPointer, Downloads, ModelPointer
from trainlane.stages.step import step
from trainlane.workspace.files import write_text
from trainlane.workspace.records import JobSpec


def train(ticket: str, downloads: str, data: DatasetPointer) -> ModelPointer:
    with step("train", ticket) as current:
        run, settings = current.run, current.settings
        fetched = Downloads.model_validate_json(downloads)
        basis = continuation.check(run, settings, data.digest, fetched.base_model_digest)
        total = settings.train.total_steps(-(-data.train_samples // basis.global_batch))
        state = run.state()
        if (reached := max([*run.checkpoint_steps(), state.trained_steps or 0])) > total:
            raise RunConflict(
                f"The run {run.name} has already reached step {reached:,}, and these settings end at {total:,}. "
                "Raise train.epochs or train.max_steps, or choose another name."
            )
        write_text(run.settings, dump(settings))
        if state.trained_steps == total and run.model.exists():
            console.note(f"already trained for {console.count(total, 'step')}")
        else:
            run.result.unlink(missing_ok=True)
            run.save_state(state.model_copy(update={"basis": basis, "trained_steps": None, "evaluated_by": None}))
            spec = JobSpec(
                stage="train",
                settings=settings.model_dump(mode="json"),
                dataset=data.path,
                base_model=fetched.base_model,
                global_batch=basis.global_batch,
            )
            run_job(launcher_for(settings), run, spec)
            run.save_state(run.state().model_copy(update={"trained_steps": total}))
        return ModelPointer(path=current.workspace.portable(run.model), base_model=fetched.base_model, steps=total)
