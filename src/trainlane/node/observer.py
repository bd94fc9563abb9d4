"""All that a node finds out around its ranks: pre-flight before, the hardware during, and NCCL's logs after."""

import contextlib
import glob
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainlane import console
from trainlane.node import caches, gpus, hardware, preflight, shard_cache, verbs
from trainlane.node.cgroup import Cgroup
from trainlane.node.sensors import Sensor, sensors
from trainlane.node.sysfs import Sysfs
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder, hwstat, nccl_log
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.observations import Observations, Transport, keep


class Observer:
    def __init__(self, attempt: AttemptFolder, node: int, settings: Settings, environment: dict[str, str]) -> None:
        self._attempt, self._node, self._settings = attempt, node, settings
        self._files, self._sysfs, self._began = Observations(attempt), Sysfs(), time.time()
        self._survey = survey = preflight.survey(settings, attempt.path, environment, self._sysfs, node)
        survey.environment.setdefault("NCCL_DEBUG_FILE", str(self._files.nccl_logs(node)))
        self._environment = environment | survey.environment
        survey.label = self._claim_label(is_shared=SHARED_HOST in environment and settings.cluster.nodes > 1)
        keep(survey, self._files.survey(node))
        for finding in survey.findings:
            if finding.level == "warning" and node == 0:  # the first rank passes on those of the others
                self._say(f"[trainlane warning] {finding}")
            else:
                self._say(f"pre-flight {finding.level}: {finding}")

    @property
    def refusal(self) -> str:
        """Why the ranks should not start, if there is a reason."""
        errors = [str(finding) for finding in self._survey.findings if finding.level == "error"]
        heading = f"Pre-flight failed on node {self._node} ({self._survey.host}):"
        return "\n  ".join([heading, *errors]) if errors else ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[dict[str, str]]:
        """Yields the ranks' environment, and sums up however the block ends."""
        label, interval = self._survey.label, self._settings.monitor.interval
        files = self._files.hwstat(label), self._files.storage_log(label)
        sampler = hardware.Sampler(self._sensors, interval, *files) if interval else None
        is_amd = self._settings.cluster.accelerator == "amd" or Path("/dev/kfd").exists()
        kept = caches.kept_for(self._attempt.run, self._node, self._settings, has_gpus=bool(self._survey.gpus))
        try:
            with (
                shard_cache.provided(self._settings.cluster, self._environment) as handle,
                caches.provided(self._environment, is_amd=is_amd, kept=kept) as variables,
            ):
                yield self._environment | variables | handle
        finally:
            self._read_logs()
            if sampler:
                sampler.stop()
                self._say(f"hardware of {label}:", *(f"  {line}" for line in hardware.summary(hwstat.read(files[0]))))

    def send_rdma_traffic(self, goes_on: Callable[[], bool]) -> None:
        if (nodes := self._settings.cluster.nodes) > 1:
            findings = verbs.Ring(self._attempt, self._survey, nodes, goes_on).check()
            self._survey.findings += findings
            keep(self._survey, self._files.survey(self._node))
            self._say(*(f"pre-flight {finding.level}: {finding}" for finding in findings))

    def fabric_fault(self) -> str:
        """What NCCL's logs blame for a failure at the start. Later, the same errors follow from any peer's death."""
        if self._files.probe.exists():
            return ""
        return next((str(finding) for log in self._logs() for finding in nccl_log.troubles(log)), "")

    def _claim_label(self, *, is_shared: bool) -> str:
        """The host's name, or that and the node's number where several nodes have the same."""
        host = re.sub(r"[^\w.-]", "_", self._survey.host)
        if not self._settings.monitor.interval:
            return host
        if not is_shared:
            with contextlib.suppress(OSError):
                self._files.hwstat(host).touch(exist_ok=False)
                return host
        return f"{host}-node{self._node}"

    def _sensors(self) -> list[Sensor]:
        survey = self._survey
        devices, ports = gpus.find(self._sysfs) if survey.gpus else [], [port.name for port in survey.ports]
        return sensors(devices, Cgroup(), self._attempt.path, self._sysfs, survey.interfaces, ports)

    def _logs(self) -> Iterator[str]:
        pattern = glob.escape(self._environment["NCCL_DEBUG_FILE"])
        pattern = pattern.replace("%h", self._survey.host.partition(".")[0]).replace("%p", "*")
        is_ours = self._environment["NCCL_DEBUG_FILE"] == str(self._files.nccl_logs(self._node))
        for path in map(Path, sorted(glob.glob(pattern))):  # noqa: PTH207 (the pattern is absolute)
            with contextlib.suppress(OSError):
                # Where the user chose the place, it may hold earlier jobs' logs, or be a device.
                if path.is_file() and (is_ours or path.stat().st_mtime >= self._began):
                    yield nccl_log.read(path)

    def _read_logs(self) -> None:
        survey, warnings = self._survey, []
        for log in self._logs():
            found = nccl_log.transport(log)
            if why := nccl_log.why_silent(self._environment):
                found = Transport(kind="unavailable", why_unavailable=why)
            survey.transports.append(found.model_copy(update={"node": self._node}))
            warnings += re.findall(r"NCCL WARN .*", log)
            troubles = [f.model_copy(update={"node": self._node, "host": survey.host}) for f in nccl_log.troubles(log)]
            survey.findings += [finding for finding in troubles if finding not in survey.findings]
        if survey.transports:
            keep(survey, self._files.survey(self._node))
            # NCCL would have printed its warnings, had we not sent them to a file.
            self._say(*list(dict.fromkeys(warnings))[:20], f"on this node: {nccl_log.summarize(survey.transports)[1]}")

    def _say(self, *lines: str) -> None:
        text = "".join(f"{line}\n" for line in lines)
        console.write(text)
        with contextlib.suppress(OSError), self._attempt.log(self._node).open("a", errors="replace") as file:
            file.write(text)
