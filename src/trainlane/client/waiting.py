"""Follows a run on a pipeline server, whose own account of it has no progress, no reason for a wait and no error.

Those are in the steps' logs and in Argo's workflow, which only the server's older APIs give, and not to everybody.
"""

import contextlib
import json
import re
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from trainlane import console
from trainlane.client.connection import Connection
from trainlane.client.display import Display
from trainlane.console import Event
from trainlane.errors import Evicted, Interrupted, TrainlaneError, from_exit_code
from trainlane.launch.base import Unreachable
from trainlane.launch.follow import retry

_STEPS = ("plan", "download", "shard", "train", "evaluate", "promote")
_ENDED = ("succeeded", "failed", "canceled", "skipped")
_LONGEST_PAUSE = 10
_LOG_BYTES_A_SECOND = 20_000  # a log comes only whole, so a long one is asked for less often
_RETRIES = 5  # within an hour
_EVICTED = re.compile(r"pod deleted|evict|preempt|node was low on|node shutdown|\(exit code 143\)", re.IGNORECASE)
_ADVICE = {
    "persistentvolumeclaim.*not found": "Create the PVC with `trainlane setup`, or correct its name",
    "ImagePull|ErrImage|InvalidImageName": "Check the image's name, and the service account's pull secret",
}


def state_of(item: Any) -> str:
    return str(item.state or "pending").lower()


def _tasks(run: Any) -> list[Any]:
    return list((run.run_details and run.run_details.task_details) or [])


def _steps(run: Any, state: str) -> list[str]:
    """The server also lists the tasks that it adds around ours."""
    return [task.display_name for task in _tasks(run) if task.display_name in _STEPS and state_of(task) == state]


def _pods(run: Any) -> list[tuple[str, str]]:
    """Each try at a step, in order: its node in the workflow, and its state."""
    found: list[tuple[str, str]] = []
    executors = (task for task in _tasks(run) if task.display_name == "executor" and task.start_time)
    for task in sorted(executors, key=lambda task: task.start_time):
        nodes = [child.pod_name for child in task.child_tasks or []]
        found += [(node, state_of(task) if node == nodes[-1] else "failed") for node in nodes]
    return found


def _was_terminated(run: Any) -> bool:
    """Such a run ends as FAILED. One that was retried afterwards has been RUNNING since."""
    history = [item.state for item in run.state_history or [] if item.state in ("RUNNING", "CANCELING")]
    return history[-1:] == ["CANCELING"]


@dataclass
class _Log:
    events: list[Event] = field(default_factory=list)
    is_read: bool = False
    is_whole: bool = False


class Waiter:
    def __init__(self, connection: Connection, run_id: str, name: str, url: str) -> None:
        self._connection, self._id, self._name, self._url = connection, run_id, name, url
        self._display = Display(sys.stderr)
        self._logs: dict[str, _Log] = {}
        self._log_size = 0
        self._is_told_of_logs = False
        self._state = self._reason = ""

    def wait(self) -> None:
        retried: list[float] = []
        with contextlib.closing(self._display), console.sent_to(self._display.show):
            while state_of(run := self._follow()) != "succeeded":
                retried = [then for then in retried if time.monotonic() - then < 3600]
                if len(retried) >= _RETRIES or not self._was_evicted(run):
                    raise self._error(run)
                console.warn("the step's pod was evicted; retrying the run, which goes on where it was")
                self._retry(run)
                retried.append(time.monotonic())

    def _get(self) -> Any:
        return retry(lambda: self._connection.call(lambda client: client.get_run(self._id)))

    def _follow(self) -> Any:
        pause = 0.25
        while True:
            run = self._get()
            self._show_logs(run)
            if (state := state_of(run)) in _ENDED:
                return run
            now = " ".join([state, *_steps(run, "running")])
            if now != self._state and not any(log.is_read for log in self._logs.values()):
                console.note(now)
            self._state = now
            if any(task.state == "PENDING" for task in _tasks(run)):
                self._show_wait()
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            time.sleep(max(pause, self._log_size / _LOG_BYTES_A_SECOND))

    def _read(self, path: str) -> str | None:
        with contextlib.suppress(Unreachable, TrainlaneError):
            return self._connection.text(path)
        return None

    def _log_of(self, node: str) -> str | None:
        """The server finds an archived log by the node, and a live one by the pod, whose name Argo may lengthen."""
        workflow, _, number = node.rpartition("-")
        for name in (node, f"{workflow}-system-container-impl-{number}"):
            text = self._read(f"/apis/v1alpha1/runs/{self._id}/nodes/{name}/log")
            if text is not None and not text.startswith(('{"error', "<")):  # some releases send an error as a 200
                return text
        return None

    def _show_logs(self, run: Any) -> None:
        for node, state in _pods(run):
            log, has_ended = self._logs.setdefault(node, _Log()), state in _ENDED
            if log.is_whole:
                continue
            text, log.is_whole = self._log_of(node), has_ended
            if text is None:
                if has_ended and not (self._is_told_of_logs or any(log.is_read for log in self._logs.values())):
                    self._is_told_of_logs = True
                    console.note(f"the server does not give us the steps' logs; progress is at {self._url}")
                continue
            lines = text.split("\n") if has_ended else text.split("\n")[:-1]
            events = list(filter(None, map(console.parse, lines)))
            new = events[len(log.events) :]
            for event, later in zip(new, [*new[1:], None], strict=False):
                if not (later and event.kind == later.kind == "progress" and event.text == later.text):
                    self._display.show(event)
            log.events, log.is_read, self._log_size = log.events + new, True, 0 if has_ended else len(text)

    def _nodes(self) -> dict[str, Any]:
        """Those of Argo's workflow, by their ids."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            reply = json.loads(self._read(f"/apis/v1beta1/runs/{self._id}") or "")
            return dict(json.loads(reply["pipeline_runtime"]["workflow_manifest"])["status"]["nodes"])
        return {}

    def _show_wait(self) -> None:
        waiting = (node for node in self._nodes().values() if node.get("phase") == "Pending")
        reason = next(filter(None, (node.get("message") for node in waiting)), "")
        reason = re.sub(r" (no new claims to deallocate, )?preemption:.*", "", reason).rstrip(".,")
        if reason not in (self._reason, "", "PodInitializing", "ContainerCreating"):
            advice = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)]
            console.note(". ".join([f"a step's pod is waiting: {reason}", *advice]))
        self._reason = reason

    def _last_pod(self, run: Any) -> tuple[_Log, str]:
        """Its log, and what Argo says of its end."""
        if not (pods := _pods(run)):
            return _Log(), ""
        node = pods[-1][0]
        return self._logs[node], str(self._nodes().get(node, {}).get("message", ""))

    def _was_evicted(self, run: Any) -> bool:
        if state_of(run) != "failed" or _was_terminated(run) or not _steps(run, "failed"):
            return False
        log, ending = self._last_pod(run)
        if ending:
            return bool(_EVICTED.search(ending))
        return log.is_read and all(e.exit_code == Evicted.exit_code for e in log.events if e.kind == "error")

    def _retry(self, failed: Any) -> None:
        try:
            retry(lambda: self._connection.retry_run(self._id))
        except TrainlaneError as error:
            if state_of(self._get()) in _ENDED:  # or else somebody was quicker
                raise TrainlaneError(f"The run {self._name} cannot be retried. {error}", f"See {self._url}") from None
        for _ in range(30):  # the server may go on showing the old end for a moment
            if state_of(run := self._get()) not in _ENDED or run.finished_at != failed.finished_at:
                break
            time.sleep(1)
        for node, state in _pods(failed):
            if state == "failed":  # new pods will have their names
                del self._logs[node]

    def _error(self, run: Any) -> TrainlaneError:
        state, link = state_of(run), f"See {self._url}"
        where = "".join(f" in its {name} step" for name in _steps(run, "failed")[:1])
        if state != "failed" or _was_terminated(run):
            how = "terminated" if state == "failed" else state
            return Interrupted(f"The run {self._name} was {how}{where}.", link)
        log, ending = self._last_pod(run)
        failed = f"The run {self._name} failed{where}"
        if where and (errors := [event for event in log.events if event.kind == "error"]):
            return from_exit_code(errors[0].exit_code, "\n".join([f"{failed}:", *(e.text for e in errors), link]))
        code = re.search(r"exit code (\d+)", ending) if where else None
        if where.endswith("promote step") and not log.is_read:
            failed += ", which most likely means that the gate refused its model"
        said = [ending if where else "", run.error.message if run.error else ""]
        lines = [f"{failed}.", *filter(None, said), link if log.is_read else f"We cannot read the step's log. {link}"]
        return from_exit_code(int(code[1]) if code else 1, "\n".join(lines))
