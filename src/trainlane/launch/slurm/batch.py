"""A batch job and its folder, through which any later command finds it and learns how it ended."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from trainlane import console, host
from trainlane.errors import Detached, InputError, Interrupted, TrainlaneError, explain, from_exit_code
from trainlane.launch.follow import relay, retry
from trainlane.launch.slurm import commands
from trainlane.launch.slurm.commands import CommandRefused, Entry
from trainlane.launch.slurm.script import SbatchScript
from trainlane.workspace.files import refresh, write_text
from trainlane.workspace.records import Record

_TICK_SECONDS = 0.2
_LATE_FILE_SECONDS = 10  # a network file system may show a file well after the job that wrote it has ended
_NEVER_STARTS = re.compile(
    r"PartitionTimeLimit|BadConstraints|DependencyNeverSatisfied|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
_ENDS = {
    "TIMEOUT": "reached its time limit. Raise slurm.time, or cluster.grace_seconds if saving took too long",
    "OUT_OF_MEMORY": "ran out of memory. Raise cluster.memory, or slurm.shard_cpus for sharding",
    "NODE_FAIL": "lost a node, and Slurm did not requeue it",
    "PREEMPTED": "was pre-empted, and Slurm did not requeue it",
}


class Submission(Record):
    """Saved before `sbatch` runs, so that no job can exist which a later command does not know of."""

    name: str
    uid: int
    id: str = ""


class Ending(Record):
    """The job's own account of its end. It outlasts Slurm's, which needs accounting."""

    exit_code: int = 0
    message: str = ""
    was_stopped: bool = False


def _sbatch(script: SbatchScript, *options: str) -> str:
    # On the command line the options outrank a user's SBATCH_* variables, which in the script they do not.
    try:
        return commands.call("sbatch", *script.options, *options, text=str(script))
    except CommandRefused as refusal:
        raise InputError(
            *str(refusal).splitlines(), "Check the slurm and cluster settings; `trainlane render` shows the job."
        ) from None


def try_out(script: SbatchScript) -> None:
    _sbatch(script, "--test-only")


class BatchJob:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = folder / "job.json"
        self._submission = folder / "submission.json"
        self._ending = folder / "ending.json"
        self._log_position = 0

    @property
    def id(self) -> str:
        submission = Submission.find(self._submission)
        return submission.id if submission else ""

    @property
    def log(self) -> Path:
        return self.folder / f"{self.id}.log"

    def ending(self) -> Ending | None:
        refresh(self.folder)
        return Ending.peek(self._ending)

    def has_succeeded(self) -> bool:
        return self._submission.exists() and self.ending() == Ending()

    def entry(self) -> Entry | None:
        submission = Submission.find(self._submission)
        if submission is None:
            return None
        for entry in commands.jobs_named(submission.name, submission.uid):
            if entry.id == submission.id:
                return entry
            if not submission.id and entry.is_live:  # sbatch got through, but its answer did not
                submission.model_copy(update={"id": entry.id}).save(self._submission)
                return entry
        return None

    def is_live(self) -> bool:
        """Whether the job is queued or running. Slurm is asked only if one was submitted and has not succeeded."""
        entry = None if self.has_succeeded() else retry(self.entry)
        return entry is not None and entry.is_live

    def forget(self) -> None:
        self._submission.unlink(missing_ok=True)

    def submit(self, script: SbatchScript) -> None:
        # One of this name is still ending, or belongs to a folder that was removed and made again.
        while twins := [e.id for e in retry(lambda: commands.jobs_named(script.name, os.getuid())) if e.is_live]:
            _scancel(*twins)
            time.sleep(1)
        self._ending.unlink(missing_ok=True)
        write_text(self.folder / "job.sh", str(script))
        submission = Submission(name=script.name, uid=os.getuid())
        submission.save(self._submission)

        def send() -> None:
            if not self.entry():
                submission.id = _sbatch(script, "--parsable").split()[-1].partition(";")[0]
                submission.save(self._submission)

        try:
            retry(send)
        except InputError:
            self.forget()
            raise
        except Interrupted as error:
            raise Detached(f"{error} Slurm may have accepted the job {script.name}; check with squeue.") from None
        console.note(f"submitted Slurm job {self.id}")

    def awaits_follower(self) -> bool:
        """Whether there is a job to follow, or a success to collect."""
        return self.has_succeeded() or self.is_live()

    def dismiss(self) -> None:
        """Forget a job that ended while nobody followed it."""
        if self.id and (ending := self.ending()) and ending.exit_code and not ending.was_stopped:
            console.warn(*f"Slurm job {self.id} failed while nobody followed it: {ending.message}".splitlines())
        self.forget()

    def attach(self) -> bool:
        if not self.awaits_follower():
            self.dismiss()
            return False
        console.note(f"attaching to Slurm job {self.id}")
        return True

    def follow(self, again: str, grace_seconds: int, stop_request: Path | None = None) -> None:
        """Show the job's log until its end, and raise its error. `again` says how to take the work up again.

        Only Ctrl-C and `stop_request` stop the job. SIGTERM and SIGHUP are what a lost terminal sends.
        """
        signals: list[int] = []

        def on_signal(number: int) -> None:
            if number == signal.SIGINT and number in signals:  # the controller may be down
                raise Detached(f"Not waiting for Slurm job {self.id} to end. {again}")
            signals.append(number)

        with host.on_signals(on_signal, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            for entry in self._watch():
                if signal.SIGINT in signals or (stop_request and stop_request.exists()):
                    reason = "SIGINT" if signals else "`trainlane stop`"
                    console.note("stopping")
                    self.stop(grace_seconds)
                    raise Interrupted(f"Stopped by {reason}. {again}")
                if signals:
                    raise Detached(f"No longer following Slurm job {self.id}, which goes on. {again}")
                if (
                    entry
                    and entry.state == "PENDING"
                    and not entry.has_choices
                    and _NEVER_STARTS.fullmatch(entry.reason)
                ):
                    self.stop(0)
                    raise InputError(
                        f"Slurm would never start the job ({entry.reason}), so it was cancelled. "
                        "Check slurm.time, slurm.options and cluster.nodes against the partition's limits."
                    )
        self._conclude(entry, again)

    def _watch(self) -> Iterator[Entry | None]:
        """Yield the last known entry several times a second, until the job has ended.

        A controller serves a whole site, so it is asked ever more rarely while nothing changes.
        """
        entry: Entry | None = None
        changed, due = time.monotonic(), 0.0
        while True:
            ending, now = self.ending(), time.monotonic()
            self._relay()
            if ending == Ending():  # the job may be shown for minutes more, while its nodes are cleaned up
                yield None
                return
            if now >= due or (ending and due - now > 2):
                earlier, entry = entry, retry(self.entry)
                if entry is None or not entry.is_live:
                    yield entry
                    return
                if entry != earlier:
                    changed = now
                    if entry.state != "RUNNING" and entry.reason != "None":
                        console.note(f"waiting: Slurm job {entry.id} is {entry.state.lower()} ({entry.reason})")
                due = now + min(max((now - changed) / 10, 1), 2 if ending else 30)
            yield entry
            time.sleep(_TICK_SECONDS)

    def _relay(self) -> None:
        self._log_position = relay(self.log, self._log_position)

    def _conclude(self, entry: Entry | None, again: str) -> None:
        state = entry.state if entry else ""
        deadline = time.monotonic() + (_LATE_FILE_SECONDS if state in ("", "COMPLETED", "FAILED") else 0)
        while not (ending := self.ending()) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        self._relay()
        who, log = f"Slurm job {self.id}", self.log
        self.forget()
        if ending == Ending():
            return
        if ending and not ending.was_stopped:
            raise from_exit_code(ending.exit_code, ending.message)
        if state in _ENDS:
            raise TrainlaneError(f"{who} {_ENDS[state]}. {again}")
        if ending or state == "CANCELLED":
            raise Interrupted(f"{who} was cancelled. {again}")
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        said = f"Its last line is: {lines[-1]}" if lines else f"It left no log in {self.folder}"
        raise TrainlaneError(
            f"{who} ended{f' as {state}' if state else ''} without saying why. {said}",
            *([f"See {log}"] if lines else []),
            "The nodes must see the workspace, and the Python environment of this command, at the same paths.",
        )

    def stop(self, grace_seconds: int) -> None:
        """End the job, and wait for that. A plain `scancel` would leave it only the site's KillWait to save in."""
        deadline, is_asked = time.monotonic() + grace_seconds + 15, False
        while (entry := retry(self.entry)) and entry.is_live:
            if entry.state == "RUNNING" and not is_asked:
                is_asked = True
                _scancel("--batch", "--signal=INT", entry.id)
            elif entry.state != "RUNNING" or time.monotonic() > deadline:
                _scancel(entry.id)
                if time.monotonic() > deadline:
                    break
            time.sleep(1)
            self._relay()
        if not self.has_succeeded():
            self.forget()

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Run the job's work, and leave its ending. An unforeseen error leaves its traceback in the log instead."""
        os.umask(0o002)
        submission = Submission.find(self._submission)
        if submission is None or submission.id not in ("", os.environ.get("SLURM_JOB_ID")):
            raise SystemExit(f"{self._submission} does not name this job. `trainlane run` is what submits it.")
        self._ending.unlink(missing_ok=True)  # of the allocation before a pre-emption
        try:
            with host.interruptible():
                yield
        except Exception as error:
            if not (known := explain(error)):
                raise
            console.write(f"{known}\n")
            ending = Ending(exit_code=known.exit_code, message=str(known), was_stopped=isinstance(known, Interrupted))
            ending.save(self._ending)
            raise SystemExit(known.exit_code) from None
        Ending().save(self._ending)


def _scancel(*arguments: str) -> None:
    try:
        retry(lambda: commands.call("scancel", *arguments))
    except CommandRefused as refusal:
        if not re.search(r"Invalid job id|already complet", str(refusal)):  # it ended of itself meanwhile
            raise
