"""From all that a failed job left behind to its one cause, in words, with what to do."""

import errno
import os
import re
import time

from trainlane.errors import NO_ACCESS, NOT_SHARED, InputError, Interrupted, TrainlaneError, explain
from trainlane.launch.base import JobStatus, LaunchJob
from trainlane.workspace.records import GPU_IS_FULL, Cause, Failure, Outcome

_ADVICE: dict[Cause, str] = {
    "host-memory": "Raise cluster.memory, or lower train.batch_size or cluster.procs_per_node.",
    "peer": "No rank reported a fault of its own, so check the network between the nodes.",
    "hang": "If steps may take this long, set cluster.hang_seconds.",
}
# A cause that a restart would meet again.
PERMANENT: tuple[Cause, ...] = ("input", "fatal", "host-memory", "stopped")


def evidence(job: LaunchJob, status: JobStatus | None) -> list[Failure]:
    """All known failures, the most telling first.

    A rank that loses a peer fails too, often sooner than the loss is recorded, so time comes last.
    """
    folder = job.folder
    found = [failure for path in folder.failures() if (failure := Failure.peek(path))]
    if status and status.failure and status.failure.cause == "fatal":  # to the nodes it looked like pre-emption
        return [status.failure]
    if status:
        explained = {failure.node for failure in found}
        for told in filter(None, (status.failure, *(node.failure for node in status.nodes))):
            if told.node not in explained or told.cause == "host-memory":
                found.append(told.model_copy(update={"time": told.time or time.time()}))
    found += filter(None, [Failure.peek(folder.save_request)])
    if (outcome := Outcome.peek(folder.outcome)) and not outcome.finished:
        requests = [failure for failure in found if failure.cause == "preempted"]
        return requests or [Failure(cause="preempted", message="was asked to stop")]
    return sorted(
        found,
        key=lambda f: (f.cause == "peer", f.cause != "host-memory", f.cause != "gpu-memory", f.rank is None, f.time),
    )


def from_log(node: int, log: str) -> Failure:
    """For a node that failed before it could leave a record."""
    last = log.strip().rpartition("\n")[2] or "no output"
    if known := explain(RuntimeError(log[-20_000:])):
        return Failure(cause="fatal", message=str(known), node=node, code=known.code)
    if full := GPU_IS_FULL.search(log):
        ranks = re.findall(r"(?m)^rank (\d+): Traceback", log[: full.start()])
        line = log[log.rfind("\n", 0, full.start()) + 1 :].partition("\n")[0]
        return Failure(cause="gpu-memory", message=line[:2000], node=node, rank=int(ranks[-1]) if ranks else None)
    tagged = re.fullmatch(rf"(.*) \[({NOT_SHARED}|{NO_ACCESS})\]", last)  # as the node command prints its error
    if tagged or any(os.strerror(number) in last for number in (errno.EACCES, errno.EROFS)):
        message, code = tagged.groups() if tagged else (last, NO_ACCESS)
        return Failure(cause="fatal", message=f"A node cannot use the workspace: {message}", node=node, code=code)
    return Failure(cause="error", message=last, node=node)


def describe(failure: Failure) -> str:
    """One sentence, or a few: who failed, and how."""
    node = f"node {failure.node}" + (f" ({failure.host})" if failure.host else "")
    who = "the job" if failure.node is None else node if failure.rank is None else f"rank {failure.rank} on {node}"
    when = f" in step {failure.step + 1}" if failure.step else ""
    match failure.cause:
        case "input" | "fatal":
            return failure.message if failure.rank is None else f"{failure.message} (Seen by {who}.)"
        case "error" | "peer":
            text = f"{who} failed{when}: {failure.message}"
        case "gpu-memory":
            text = f"{who} ran out of GPU memory{when}: {failure.message}"
        case "host-memory":
            text = f"{who} ran out of memory on the host{when}: {failure.message}"
        case _:
            text = f"{who} {failure.message}"
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def as_error(job: LaunchJob, failure: Failure, ending: str = "") -> TrainlaneError:
    if failure.cause == "stopped":
        return Interrupted(failure.message)
    if failure.cause in ("input", "fatal"):
        return (InputError if failure.cause == "input" else TrainlaneError)(
            *describe(failure).split("\n"), code=failure.code
        )
    where = job.folder.path if failure.cause == "hang" or failure.node is None else job.folder.log(failure.node)
    parts = (*describe(failure).splitlines(), ending, _ADVICE.get(failure.cause, ""), f"See {where}")
    return TrainlaneError(*filter(None, parts))
