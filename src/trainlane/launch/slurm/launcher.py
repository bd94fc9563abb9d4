"""The login node's side: it submits a stage or finds it submitted, and collects what came of it."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from trainlane import console
from trainlane.errors import InputError, Interrupted, RunConflict, TrainlaneError
from trainlane.launch.attempts import mark_as_lost
from trainlane.launch.base import LaunchJob, for_cluster, is_same_work
from trainlane.launch.follow import retry
from trainlane.launch.slurm import batch, script
from trainlane.launch.slurm.batch import BatchJob
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, RunFolder
from trainlane.workspace.records import JobSpec, Outcome, Plan, Record


def job_of(run: RunFolder) -> BatchJob:
    """A run has one job at a time."""
    return BatchJob(run.submission.parent)


def _script(run: RunFolder, stage: str, settings: Settings) -> script.SbatchScript:
    return script.for_nodes(run, stage, job_of(run).folder, settings)


class SlurmLauncher:
    name = "slurm"

    def render(self, job: LaunchJob) -> str:
        return str(_script(job.folder.run, "train", job.settings))

    def resolve(self, settings: Settings, run: RunFolder) -> Settings:
        settings = for_cluster(settings)
        retry(lambda: self._check(run, settings), 60)
        return settings

    def _check(self, run: RunFolder, settings: Settings) -> None:
        image = script.image_of(settings)
        if image and "://" not in image and not Path(image).exists():
            raise InputError(
                f"cluster.image is {image}, and there is no such file. On Slurm it names an Apptainer image, "
                "or an address such as docker://NAME. Unset, the nodes use the environment of this command."
            )
        if not job_of(run).is_live():  # or the job itself could be what a limit on jobs counts against us
            batch.try_out(_script(run, "train", settings))
            if settings.slurm.shard_partition:
                batch.try_out(script.for_sharding(job_of(run).folder, settings, ["true"]))

    def submit_and_wait(self, run: RunFolder, spec: JobSpec) -> tuple[AttemptFolder, Outcome]:
        job, settings = job_of(run), Settings.model_validate(spec.settings)
        is_same = is_same_work(JobSpec.peek(job.spec), spec)
        if not is_same and run.submission.exists():
            _make_way(run)
        if not (is_same and job.attach()):
            job.folder.mkdir(parents=True, exist_ok=True)
            spec.save(job.spec)
            job.submit(_script(run, spec.stage, settings))
            how = "repeat the command" if run.is_evaluation else f"run with --name {run.name}"
            console.note(f"it outlasts this terminal; to attach again, {how}")
        again = run.how_to_continue
        try:
            job.follow(again, settings.cluster.grace_seconds, run.stop_request)
        except TrainlaneError as error:
            if run.submission.exists():
                raise
            mark_as_lost(run)  # the keeper may have been killed before it could complete the run's history
            if isinstance(error, Interrupted) and (steps := run.checkpoint_steps()):
                raise Interrupted(str(error).replace(again, f"Step {steps[-1]:,} is saved. {again}")) from None
            raise
        attempt = run.attempt(run.state().attempts[-1].name)
        return attempt, Outcome.load(attempt.outcome)

    def awaits_follower(self, run: RunFolder) -> bool:
        return job_of(run).awaits_follower()

    def admit(self, run: RunFolder, settings: Settings) -> None:
        if not run.submission.exists():
            return
        plan = Plan.peek(run.plan)
        if not (plan and Settings.model_validate(plan.settings) == settings and self.awaits_follower(run)):
            _make_way(run)

    def shards_in_a_job(self, settings: Settings) -> bool:
        return bool(settings.slurm.shard_partition)

    def shard(self, folder: Path, settings: Settings, spec: Record, command: list[str]) -> None:
        job = BatchJob(folder)
        if job.has_succeeded():  # yet we are asked again, so the dataset has since been removed
            job.forget()
        if not job.attach():
            folder.mkdir(exist_ok=True)
            spec.save(job.spec)
            job.submit(script.for_sharding(folder, settings, command))
        job.follow("To continue, run the same command again.", grace_seconds=0)

    def inside(self, folder: Path) -> AbstractContextManager[None]:
        return BatchJob(folder).inside()

    def stop(self, run: RunFolder) -> None:
        job = job_of(run)
        job.stop(Settings.model_validate(JobSpec.load(job.spec).settings).cluster.grace_seconds)
        mark_as_lost(run)


def _make_way(run: RunFolder) -> None:
    job = job_of(run)
    # Elsewhere there is nobody to ask, and only a job's own ending proves that it is over.
    if job.is_live() if shutil.which("squeue") else job.id and not job.ending():
        raise RunConflict(
            f"The run {run.name} still has Slurm job {job.id}, with other settings or inputs. Attach to it with "
            f"those that it has, or end it with `trainlane stop {run.name}` on the login node."
        )
    job.dismiss()
    mark_as_lost(run)
