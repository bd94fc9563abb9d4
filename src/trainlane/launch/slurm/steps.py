"""The launcher that the keeper uses. Each attempt is one `srun` step, so a restart does not queue again."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from trainlane import host
from trainlane.launch.base import JobStatus, LaunchJob, NodeStatus
from trainlane.workspace.records import Failure

_TASKS_ENDED = re.compile(r"^srun: error: (\S+): tasks? ([\d,-]+): (.+)$", re.MULTILINE)
_LABELLED = re.compile(r" *(\d+): ?(.*)")


def ended_nodes(output: str) -> dict[int, NodeStatus]:
    """The nodes that srun has reported as failed."""
    ended = {}
    for machine, tasks, how in _TASKS_ENDED.findall(output):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", tasks):
            for node in range(int(first), int(last or first) + 1):
                failure = None  # a node that exits by itself has left its own record
                if how == "Out Of Memory":
                    failure = Failure(cause="host-memory", message="was killed by Slurm", node=node, host=machine)
                elif not how.startswith("Exited"):
                    failure = Failure(cause="lost", message=f"ended, and srun says: {how}", node=node, host=machine)
                ended[node] = NodeStatus("failed", failure)
    return ended


def output_of(output: str, node: int) -> str:
    """A node's lines or, where it has none, those of srun and of the set-up."""
    lines = [(_LABELLED.fullmatch(line), line) for line in output.splitlines()]
    own = [match[2] for match, _ in lines if match and int(match[1]) == node]
    return "\n".join(own or [line for match, line in lines if not match])


def _output(job: LaunchJob) -> Path:
    return job.folder.path / "srun.log"


class StepLauncher:
    name = "slurm"
    poll_seconds = 0.5

    def __init__(self, script: Path) -> None:
        self.is_near_limit = False
        self._script = script
        self._job: LaunchJob | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def submit(self, job: LaunchJob) -> None:
        if job == self._job:
            return
        self.close()
        with _output(job).open("wb") as output:
            self._process = subprocess.Popen(
                ["bash", str(self._script), str(job.folder.path), str(host.free_port())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # srun answers SIGTERM and SIGINT by killing the nodes, unsaved
            )
        self._job, self._is_cancelled = job, False

    def status(self, job: LaunchJob) -> JobStatus | None:
        if job != self._job or self._process is None:
            return None
        code, folder = self._process.poll(), job.folder
        if code is not None and self._is_cancelled:
            return None
        if self.is_near_limit and not folder.save_request.exists():
            Failure(cause="preempted", message="is near its time limit").leave(folder.save_request)
        output = _output(job).read_text(errors="replace")
        ended, files = ended_nodes(output), set(folder.path.iterdir())
        nodes = [
            NodeStatus("succeeded")
            if folder.done(node) in files
            else ended.get(node)
            or NodeStatus("failed" if code is not None else "running" if folder.log(node) in files else "waiting")
            for node in range(job.settings.cluster.nodes)
        ]
        return JobStatus(nodes, failure=self._failed_start(job, nodes, files, output))

    def _failed_start(self, job: LaunchJob, nodes: list[NodeStatus], files: set[Path], output: str) -> Failure | None:
        """A module, a set-up line, the image or the interpreter is wrong, and would be wrong again."""
        if self._is_cancelled or job.folder.save_request.exists():
            return None
        for node, status in enumerate(nodes):
            if status == NodeStatus("failed") and job.folder.log(node) not in files:
                lines = [line for line in output_of(output, node).splitlines() if line.strip()]
                said = "".join(f"\n  {line}" for line in lines[-12:])
                return Failure(
                    cause="fatal",
                    message=f"Trainlane did not start on node {node}:{said or ' there is no output.'}\n"
                    f"Check slurm.modules, slurm.setup, slurm.python and cluster.image. See {_output(job)}",
                )
        return None

    def logs(self, job: LaunchJob, node: int) -> str:
        return output_of(_output(job).read_text(errors="replace"), node)

    def cancel(self, job: LaunchJob) -> None:
        """Nodes that have started learn of it from the request to save, or from the lease."""
        if job == self._job:
            self._is_cancelled = True
            if not job.folder.log(0).exists():
                self.close()

    def close(self) -> None:
        """Kill the step. One that outlived its cancellation holds the resources of the next."""
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)
