"""What nodes and ranks measure and leave in an attempt's folder, for the doctor and the report to read.

Any of it may be absent: a node can die early, and a user's own script has no ranks of ours.
"""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from trainlane.workspace.layout import AttemptFolder
from trainlane.workspace.records import Attempt, Record

CACHE_VARIABLE = "TRAINLANE_SHARD_CACHE"  # a folder for the nodes' shard caches, or `off`
SHARING_FIX = "Mount one ReadWriteMany volume, or one network file system, at the same path on every node."

Level = Literal["ok", "warning", "error"]
Activity = Literal["startup", "data", "compute", "communication", "checkpoints", "evaluation"]
CacheState = Literal["on", "full", "failed", "no disk", "off", "not needed"]  # of a node's shard cache
Kept = TypeVar("Kept", bound=Record)


class Finding(BaseModel):
    """The result of one check. Whatever is not `ok` comes with its fix."""

    check: str
    level: Level
    message: str
    fix: str = ""
    node: int | None = None
    host: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


class Port(BaseModel):
    """An RDMA port that training may use."""

    device: str
    number: int
    link: Literal["RoCE", "InfiniBand"]
    interface: str = ""
    mode: str = ""
    address: str = ""
    gid_index: int | None = None
    rate: str = ""

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


class Transport(BaseModel):
    """What one rank used to reach other nodes. An `idle` rank had no channel to any."""

    kind: Literal["rdma", "tcp", "idle", "unavailable"]
    rank: int | None = None
    node: int | None = None
    network: str = ""
    devices: list[str] = Field(default_factory=list)
    channels: int = 0
    gpudirect_channels: int = 0
    why_unavailable: str = ""

    @property
    def is_loopback(self) -> bool:
        return self.devices in (["lo"], ["lo0"])


class Survey(Record):
    """A node as pre-flight found it. `transports` is added when the node ends."""

    node: int
    host: str
    label: str = ""  # the HOST in the names of its files
    findings: list[Finding] = Field(default_factory=list)
    environment: dict[str, str] = Field(default_factory=dict)
    interfaces: list[str] = Field(default_factory=list)
    ports: list[Port] = Field(default_factory=list)
    expects_rdma: bool = False  # on these ports, or through a plugin
    gpus: list[str] = Field(default_factory=list)
    cores: float = 0
    memory_bytes: int = 0
    image: str = ""
    versions: dict[str, str] = Field(default_factory=dict)
    seconds: float = 0
    transports: list[Transport] = Field(default_factory=list)


class Probe(Record):
    """The ranks' part of pre-flight. Bandwidths are in bytes a second."""

    findings: list[Finding] = Field(default_factory=list)
    transports: list[Transport] = Field(default_factory=list)
    message_bytes: int = 0
    bus_bandwidth: float | None = None
    node_bandwidths: list[float] = Field(default_factory=list)
    seconds: float = 0


class Reads(BaseModel):
    """Where a rank's shards came from. Bytes are counted only where they could come from the cache."""

    cache: CacheState | None = None  # None where no node of ours started the rank
    volume_bytes: int = 0
    cache_bytes: int = 0


class TimeSplit(Record):
    """Where one rank's time went. `communication` includes waiting for slower ranks."""

    rank: int
    node: int
    host: str
    unit: str = "samples"
    steps: int = 0
    seconds: dict[Activity, float] = Field(default_factory=dict)
    recent_waits: dict[int, float] = Field(default_factory=dict)  # by step, to tell transfer from waiting
    # Earlier releases recorded none of the rest.
    reading_share: float | None = None  # of the wait for batches. The rest is for decoding
    reads: Reads = Field(default_factory=Reads)
    loader_threads: int | None = None
    step_flops: float = 0  # the mean of this rank's model FLOPs; 0 where they are not known
    device: str = ""  # a GPU's name
    precision: str = ""


class Observations:
    def __init__(self, attempt: AttemptFolder) -> None:
        self._path = attempt.path
        self.probe = attempt.path / "probe.json"

    def survey(self, node: int) -> Path:
        return self._path / f"node-{node}.survey.json"

    def greeting(self, node: int) -> Path:
        """Written on each node and looked for on the first, to show that they share the folder."""
        return self._path / f".node-{node}.here"

    def split(self, rank: int) -> Path:
        return self._path / f"rank-{rank}.time.json"

    def hwstat(self, label: str) -> Path:
        return self._path / f"{label}-hwstat.csv"

    def storage_log(self, label: str) -> Path:
        return self._path / f"{label}-metrics.log"

    def nccl_logs(self, node: int) -> Path:
        """NCCL fills in the process id."""
        return self._path / f"node-{node}.nccl.%p.log"

    def surveys(self) -> list[Survey]:
        return sorted(self._all(Survey, "node-*.survey.json"), key=lambda survey: survey.node)

    def splits(self) -> list[TimeSplit]:
        return sorted(self._all(TimeSplit, "rank-*.time.json"), key=lambda split: split.rank)

    def findings(self) -> list[Finding]:
        probe = Probe.peek(self.probe) or Probe()
        return [*(finding for survey in self.surveys() for finding in survey.findings), *probe.findings]

    def transports(self) -> list[Transport]:
        """By rank. A node's last reading of the logs outranks the first, as peers connect only when needed."""
        first = (Probe.peek(self.probe) or Probe()).transports
        last = [transport for survey in self.surveys() for transport in survey.transports]
        by_rank = {t.rank: t for t in (*first, *last) if t.rank is not None}
        return [by_rank[rank] for rank in sorted(by_rank)] or last

    def _all(self, kind: type[Kept], pattern: str) -> list[Kept]:
        return [record for path in self._path.glob(pattern) if (record := kind.peek(path))]


def keep(record: Record, path: Path) -> None:
    """Save if the disk allows. No measurement is worth a failed job."""
    with contextlib.suppress(OSError):
        record.save(path, durable=False)


def useful_share(attempts: Iterable[Attempt]) -> float | None:
    """Of the time that training jobs took, the part spent on steps that were kept. A script's steps are not timed."""
    ended = [attempt for attempt in attempts if attempt.stage == "train" and attempt.ended]
    wall = sum((attempt.ended or 0) - attempt.started - attempt.evaluation_seconds for attempt in ended)
    useful = sum(a.step_seconds * max(1 - a.steps_lost / max(a.last_step - a.first_step, 1), 0) for a in ended)
    return round(useful / wall, 4) if wall > 0 and any(attempt.step_seconds for attempt in ended) else None


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as `rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun}{'s' if len(ordered) > 1 else ''} {spans}"


def merged(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Each distinct finding once, the gravest first, with the nodes that it was made on."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.level, finding.message), []).append(finding)
    rows = []
    for same in groups.values():
        nodes = [finding.node for finding in same if finding.node is not None]
        rows.append((numbered("node", nodes) if nodes else "", same[0]))
    return sorted(rows, key=lambda row: ("error", "warning", "ok").index(row[1].level))
