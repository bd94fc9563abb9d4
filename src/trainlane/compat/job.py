"""A run whose nodes somebody else has started. Its first process does what the pipeline's steps would."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from trainlane import console, host
from trainlane.client.display import shown_on_stderr
from trainlane.compat.translate import Translation
from trainlane.data.sources import credentials
from trainlane.errors import InputError, explain
from trainlane.launch import attempts, diagnose
from trainlane.launch.base import job_for
from trainlane.settings import Settings, dump
from trainlane.settings.fields import IMAGE
from trainlane.stages import continuation, download, results, shard, train
from trainlane.stages.locate import locate
from trainlane.stages.pointers import Downloads
from trainlane.stages.step import claim
from trainlane.tasks import ask
from trainlane.workspace import AttemptFolder, Workspace, activity
from trainlane.workspace.files import key_of, lock, refresh, write_text
from trainlane.workspace.records import STOPPED_EARLY, DatasetUse, Failure, JobSpec, Lease, Outcome, Plan, RunState

_CLASSIC = "trainlane.tasks.classic:Classic"


def command(main: Callable[[], int]) -> NoReturn:
    """End the process with one message and the right exit code."""
    os.umask(0o002)  # the next pod may run under another UID of the same group
    try:
        with host.interruptible():
            code = main()
    except Exception as error:
        if not (known := explain(error)):
            raise
        print(f"error: {known}", file=sys.stderr)
        code = known.exit_code
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait for threads that are stuck in a broken collective


def _with_backend(translation: Translation, settings: Settings) -> Settings:
    """Whoever asks for NCCL or RDMA does not get something slower without a word."""
    if translation.backend in ("nccl", "rccl"):
        vendor, count = ask.gpus()
        if not count:
            raise InputError("The backend is nccl, but torch sees no GPU. Check the driver, or use the backend gloo.")
        settings = settings.replace(cluster={"accelerator": vendor})
    if translation.switch("ENABLE_RDMA", False) and settings.cluster.nodes > 1:
        if settings.cluster.has_gpus or (settings.cluster.accelerator == "auto" and ask.gpus()[1]):
            return settings.replace(network={"rdma": "require"})
        console.warn("ENABLE_RDMA: no effect, as the ranks run on CPUs, over TCP")
    return settings


class DropIn:
    def __init__(self, translation: Translation, output: Path, shared: Path) -> None:
        self._translation, self._output = translation, output.absolute()
        self._workspace = Workspace.at(shared / "workspace")
        self._run_lock = contextlib.ExitStack()
        self._dataset: DatasetUse | None = None
        # Each process is given the same secrets, and keeps them to itself.
        self._settings, variables = credentials.separate(translation.settings(), is_on_node=True)
        os.environ.update(variables)

    def prepare(self) -> str:
        """Gives the attempt's folder. The same command finds the same run, and so continues it."""
        with shown_on_stderr():
            for note in self._translation.notes:
                console.warn(note)
            if any(path.is_file() for path in (self._output, *self._output.parents)):
                raise InputError(f"The output folder {self._output} is a file, or lies under one. Name a folder.")
            settings = _with_backend(self._translation, self._settings)
            fetched = Downloads(data="", data_digest="")
            if not settings.train.script:
                settings, fetched = self._with_data(settings)
            self._output.mkdir(parents=True, exist_ok=True)
            return str(self._open(settings, fetched).path)

    def _with_data(self, settings: Settings) -> tuple[Settings, Downloads]:
        workspace = self._workspace
        if settings.task == IMAGE:
            source = Path(settings.data.source).resolve()
            if any(place.is_relative_to(source) for place in (workspace.root, self._output.resolve())):
                settings = settings.replace(data={"source": str(source / "train")})  # the rest is not all data
            settings = settings.replace(cluster={"env": {"OUTPUT_DIR": str(self._output)}})
            settings = settings.model_copy(update={"task": _CLASSIC})
        try:
            settings = locate(settings, workspace, [Path.cwd()])
            settings = settings.spec.preparation.check_model(settings, None)
        except InputError as error:
            raise self._translation.with_old_names(error) from None
        fetched = download.fetch_all(settings, workspace)
        dataset = shard.make_dataset(settings, workspace, fetched, begun=self._begun(settings, fetched))
        self._dataset = DatasetUse(path=str(dataset.path), reused=dataset.reused, digest=dataset.manifest.digest)
        return settings, fetched

    def _name(self, settings: Settings, fetched: Downloads, digest: str) -> str:
        wanted, fixed = settings.train, settings.fixed_options()
        batch = wanted.global_batch(settings.cluster.world_size)
        key = key_of(fixed, wanted.script, wanted.epochs, batch, digest, fetched.base_model_digest, str(self._output))
        return f"drop-in-{key[:10]}"

    def _begun(self, settings: Settings, fetched: Downloads) -> shard.Begun | None:
        """A run is named by its dataset, so a job would start afresh where this version shards its data otherwise."""
        for run in sorted(self._workspace.runs(), key=activity.last_change, reverse=True):
            state = RunState.peek(run.history)
            digest = state.basis.dataset_digest if state and state.basis else ""
            if digest and run.name == self._name(settings, fetched, digest):
                return shard.Begun(digest, set())
        return None

    def _open(self, settings: Settings, fetched: Downloads) -> AttemptFolder:
        digest, wanted = self._dataset.digest if self._dataset else "", settings.train
        batch = wanted.global_batch(settings.cluster.world_size)
        run = self._workspace.run(self._name(settings, fetched, digest))
        with lock(self._workspace.planning_lock):
            self._run_lock.enter_context(claim(run, wait=10))
        console.note(f"the run's folder is {run.path}")
        if run.state().trained_steps:
            console.note("this job has been done before; remove that folder to train afresh")
        Plan(owner="", settings=settings.model_dump(mode="json")).save(run.plan)
        write_text(run.settings, dump(settings))
        attempts.mark_as_lost(run)
        train.reopen(run, continuation.check(run, settings, digest, fetched.base_model_digest))
        spec = JobSpec(
            stage="train",
            settings=settings.model_dump(mode="json"),
            dataset=self._workspace.portable(Path(self._dataset.path)) if self._dataset else "",
            base_model=fetched.base_model,
            global_batch=batch,
            then_evaluate=bool(wanted.eval_epochs or wanted.eval_steps),
        )
        attempt = attempts.new_job(None, run, settings, spec).folder
        Lease(attempt=attempt.name, beat=0).save(run.lease)
        return attempt

    def conclude(self, attempt: AttemptFolder, code: int) -> None:
        """Record how the first process ended, and put a finished model in the output folder."""
        run = attempt.run
        with self._run_lock, shown_on_stderr():
            if code:
                failure = _first_failure(attempt)
                attempts.close_attempt(run, failure)
                results.write_failure(run, diagnose.describe(failure))
                return
            outcome = Outcome.load(attempt.outcome)
            attempts.close_attempt(run, None)
            run.save_state(
                run.state().model_copy(update={"trained_steps": outcome.step, "model_files": outcome.model_files})
            )
            if run.model.exists():
                shutil.copytree(run.model, self._output, dirs_exist_ok=True, copy_function=shutil.copyfile)
            model = str(run.model if run.model.exists() else self._output)
            results.write(run, status="succeeded", dataset=self._dataset, model=model, evaluation=outcome.evaluation)
            if outcome.evaluation:
                console.note(console.headline(outcome.evaluation))
            console.note(f"done; the output is in {self._output}")


def _first_failure(attempt: AttemptFolder) -> Failure:
    found = diagnose.evidence(job_for(attempt, Settings()), None)
    return found[0] if found else Failure(cause="error", message="see the log above")


def exit_code(attempt: AttemptFolder, code: int) -> int:
    """A job that failed, or stopped early, never passes for a finished one."""
    outcome = Outcome.peek(attempt.outcome)
    if code == STOPPED_EARLY or (outcome and not outcome.finished):
        print("Stopped early. The same command continues from the last checkpoint.", file=sys.stderr)
        return STOPPED_EARLY
    if code:
        failure = _first_failure(attempt)
        print(f"error: {diagnose.describe(failure)}", file=sys.stderr)
        if failure.cause == "gpu-memory":
            print("Where the micro-batch can be halved, the same command continues with that.", file=sys.stderr)
        return InputError.exit_code if failure.cause == "input" else 1
    return 0


def check_shared(attempt: AttemptFolder, name: str) -> None:
    refresh(attempt.path, 4)
    if not attempt.spec.exists():
        raise InputError(f"This node cannot see {attempt.path}. Give {name} a folder that all nodes share.")
