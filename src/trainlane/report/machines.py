"""The report's part on the machines: each rank's time, and each node's hardware."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trainlane import console
from trainlane.report import charts, speed, words
from trainlane.report.charts import Chart
from trainlane.report.facts import Facts, Points
from trainlane.report.words import Table
from trainlane.workspace import hwstat
from trainlane.workspace.hwstat import Column

_SHOWN_RANKS = 32
_DRAWN_NODES = 6
Columns = dict[str, Column]


@dataclass(frozen=True)
class Bar:
    rank: int
    host: str
    is_slow: bool
    parts: list[tuple[str, float, str]]  # an activity, its percentage of the longest step, and its time


def bars(facts: Facts) -> list[Bar]:
    """Of many ranks, those that worked longest."""
    if not facts.splits:
        return []
    slow = {split.rank for split in speed.slow_ranks(facts.splits)}
    longest = max(speed.per_step(split, *speed.STEP) for split in facts.splits) or 1
    busiest = sorted(facts.splits, key=lambda split: -speed.per_step(split, "data", "compute"))[:_SHOWN_RANKS]
    found = []
    for split in sorted(busiest, key=lambda split: split.rank):
        times = {activity: speed.per_step(split, activity) for activity in speed.STEP}
        parts = [(str(name), round(100 * time / longest, 2), words.duration(time)) for name, time in times.items()]
        found.append(Bar(split.rank, split.host, split.rank in slow, parts))
    return found


def outside_steps(facts: Facts) -> str:
    seconds = facts.splits[0].seconds if facts.splits else {}
    names = {"startup": "the first step and loading", "checkpoints": "saving", "evaluation": "evaluation"}
    return ", ".join(f"{words.duration(time)} on {names[name]}" for name, time in seconds.items() if name in names)


def _gpus(columns: Columns, quantity: str) -> list[Column]:
    return [column for name, column in hwstat.subjects(columns, quantity).items() if name.startswith("gpu")]


def _links(columns: Columns) -> dict[str, tuple[Column, Column | None]]:
    """What each RDMA port and interface sent and received, the busiest first."""
    links = {
        name.replace("_rdma", " RDMA"): (sent, columns.get(f"{name}_{received}_bytes_per_s"))
        for kind, received in (("sent", "received"), ("tx", "rx"))
        for name, sent in hwstat.subjects(columns, f"{kind}_bytes_per_s").items()
    }
    return dict(sorted(links.items(), key=lambda link: -link[1][0].total))


def _cell(columns: Iterable[Column | None], form: Callable[[list[Column]], str]) -> str:
    present = [column for column in columns if column]
    return form(present) if present else ""


def _against(used: str, limit: str) -> str:
    return f"{used} of {limit}" if used else "unavailable"


def _mean_percent(columns: list[Column]) -> str:
    return f"{statistics.fmean(column.mean for column in columns):.0f}%"


def _peak_size(columns: list[Column]) -> str:
    return console.size(max(column.peak for column in columns))


def _totals(columns: list[Column]) -> str:
    return " / ".join(console.size(column.total) for column in columns)


def hardware(facts: Facts) -> Table:
    rows = []
    for survey in (survey for survey in facts.surveys if survey.node in facts.hardware):
        columns = facts.hardware[survey.node]
        links = list(_links(columns).items())
        busy = [(name, pair) for name, pair in links if pair[0].total > links[0][1][0].total / 100]
        errors = hwstat.subjects(columns, "rdma_errors_per_s").values()
        rows.append(
            [
                f"{survey.node} {survey.host}",
                f"{len(survey.gpus)} x {survey.gpus[0]}" if survey.gpus else "",
                _cell(_gpus(columns, "use_percent"), _mean_percent),
                _cell(_gpus(columns, "memory_bytes"), _peak_size),
                _cell(_gpus(columns, "power_watts"), lambda found: f"{sum(c.mean for c in found):,.0f} W"),
                _against(_cell([columns.get("cpu_percent")], _mean_percent), f"{survey.cores:g}"),
                _against(_cell([columns.get("memory_bytes")], _peak_size), console.size(survey.memory_bytes)),
                _cell([columns.get(f"disk_{way}_bytes_per_s") for way in ("read", "write")], _totals),
                "\n".join(f"{name} {_cell(pair, _totals)}" for name, pair in busy),
                _cell(errors, lambda found: f"{sum(c.total for c in found):,.0f}")
                or ("unavailable" if survey.ports else ""),
            ]
        )
    header = ["Node", "GPUs", "GPU use", "GPU memory, peak", "GPU power", "Use of cores", "Memory, peak"]
    header += ["Disk read / written", "Sent / received", "RDMA errors"]
    note = f"{len(rows)} of {len(facts.surveys):,} nodes. All have their samples beside their logs."
    return Table(header, rows, note if len(rows) < len(facts.surveys) else "").trimmed()


def _averaged(columns: list[Column]) -> Points:
    samples = zip(*(column.curve for column in columns), strict=False)
    return [(points[0][0], statistics.fmean(value for _, value in points)) for points in samples]


def curves(facts: Facts) -> list[Chart]:
    nodes = {f"node {node}": columns for node, columns in list(facts.hardware.items())[:_DRAWN_NODES]}
    busiest = next((name for columns in nodes.values() for name in _links(columns)), "")
    end = max((column.seconds for columns in nodes.values() for column in columns.values()), default=0)
    across, scale = ("second", 1) if end < 600 else ("minute", 60) if end < 36_000 else ("hour", 3600)
    pickers: dict[str, Callable[[Columns], list[Column]]] = {
        "GPU use, %": lambda columns: _gpus(columns, "use_percent"),
        "GPU memory, bytes": lambda columns: _gpus(columns, "memory_bytes"),
        "GPU power, W": lambda columns: _gpus(columns, "power_watts"),
        "CPU, % of the limit": lambda columns: list(filter(None, [columns.get("cpu_percent")])),
        "Memory, bytes": lambda columns: list(filter(None, [columns.get("memory_bytes")])),
        f"Sent on {busiest}, bytes/s": lambda columns: [p[0] for n, p in _links(columns).items() if n == busiest],
    }
    found = []
    for title, pick in pickers.items():
        series = {node: [(x / scale, y) for x, y in _averaged(pick(columns))] for node, columns in nodes.items()}
        found.append(charts.chart(title, series, across=across, from_zero=True))
    return list(filter(None, found))
