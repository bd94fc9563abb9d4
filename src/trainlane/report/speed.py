"""What limited a run's speed, from its ranks' stopwatches.

A rank's `communication` is transfer plus waiting for slower ranks. In each step the last rank to arrive waits for
nobody, so the shortest wait is the transfer. That tells a slow network from a slow rank.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainlane import console
from trainlane.report.words import Statement, capitalized, duration
from trainlane.workspace.observations import Activity, TimeSplit, numbered

STEP: tuple[Activity, ...] = ("data", "compute", "communication")

LIMITING = 0.25  # of a step. Less than this is not worth a change of settings
_NOTABLE = 0.1  # of a step
_SLOW_RANK = 1.4  # times the usual rank's work
FEW_STEPS = 10
_PAUSES: dict[Activity, str] = {
    "checkpoints": "Saving took {} of the run: raise train.save_steps or train.save_epochs.",
    "evaluation": "Evaluation took {} of the run: raise train.eval_steps or train.eval_epochs.",
}


@dataclass(frozen=True)
class Cause:
    """Of the wait for batches."""

    what: str
    changes: list[str]  # the likeliest to help comes first

    @property
    def remedy(self) -> str:
        return "; or ".join(self.changes)


def per_step(split: TimeSplit, *activities: Activity) -> float:
    return sum(split.seconds.get(activity, 0) for activity in activities) / split.steps


def _mean(splits: Sequence[TimeSplit], *activities: Activity) -> float:
    return statistics.fmean(per_step(split, *activities) for split in splits)


def data_share(splits: Sequence[TimeSplit]) -> float:
    return _mean(splits, "data") / _mean(splits, *STEP)


def _transfer(splits: Sequence[TimeSplit]) -> float:
    """Seconds a step."""
    steps = set.intersection(*(set(split.recent_waits) for split in splits))
    waits = [[split.recent_waits[step] for split in splits] for step in steps]
    least = min(per_step(split, "communication") for split in splits)
    if not (waited := sum(map(statistics.fmean, waits))):
        return least
    return min(least, _mean(splits, "communication") * sum(map(min, waits)) / waited)


def slow_ranks(splits: Sequence[TimeSplit]) -> list[TimeSplit]:
    """Those that keep the usual rank waiting for a good part of each step. The slowest comes first."""
    work = {split.rank: per_step(split, "data", "compute") for split in splits}
    usual, step = statistics.median_low(work.values()), _mean(splits, *STEP)
    slow = [s for s in splits if work[s.rank] > _SLOW_RANK * usual and work[s.rank] - usual > LIMITING * step]
    return sorted(slow, key=lambda split: -work[split.rank])


def limit(
    splits: Sequence[TimeSplit], settings: Mapping[str, Any], *, is_tcp: bool, cause: Cause | None = None
) -> Statement:
    """`is_tcp` is for TCP between machines."""
    if not splits or not (step := _mean(splits, *STEP)):
        why = "the script has its own loop" if settings.get("train.script") else "no step after the first was timed"
        return Statement("Speed", "Not measured", f"What limited speed is unavailable: {why}.")
    data, transfer = data_share(splits), _transfer(splits) / step
    waiting = max(_mean(splits, "communication") / step - transfer, 0)
    each = f"of each {duration(step)} step"
    mostly = f", mostly for {cause.what}" if cause else ""
    if slow := slow_ranks(splits):
        headline, text, advice = _blame(slow, splits)
    elif data >= max(LIMITING, transfer):
        headline, text = "Limited by data", f"Data limited speed: ranks waited for their next batch {data:.0%} {each}"
        text += f"{mostly}."
        advice = "Raise train.workers and cluster.cpus, or put the workspace on faster storage."
        advice = f"{capitalized(cause.remedy)}." if cause else advice
    elif transfer >= LIMITING and len(splits) > 1:
        headline = "Limited by communication"
        text = f"Communication limited speed: exchanging tensors took {transfer:.0%} {each}."
        advice = _network_advice(settings, is_tcp)
    else:
        headline, text = "Limited by compute", f"Compute limited speed: it took {1 - data - transfer:.0%} {each}."
        if waiting >= _NOTABLE:
            text += f" That includes {waiting:.0%} in which ranks waited for whichever was slowest."
        advice = _compute_advice(settings)
        if cause and data >= _NOTABLE:
            text += f" Ranks also waited {data:.0%} of it for their next batch{mostly}."
            advice += f" To wait less, {cause.remedy}."
    if (steps := min(split.steps for split in splits)) < FEW_STEPS:
        text += f" This rests on only {console.count(steps, 'timed step')}."
    total = sum(splits[0].seconds.values())
    for activity, sentence in _PAUSES.items():
        if (spent := splits[0].seconds.get(activity, 0)) > max(LIMITING * total, 10):
            advice += " " + sentence.format(f"{spent / total:.0%}")
    return Statement("Speed", headline, text, advice, "ok" if headline == "Limited by compute" else "warning")


def _blame(slow: Sequence[TimeSplit], splits: Sequence[TimeSplit]) -> tuple[str, str, str]:
    worst, others = slow[0], [split for split in splits if split not in slow]
    extra = {activity: per_step(worst, activity) - _mean(others, activity) for activity in STEP[:2]}
    activity = max(extra, key=extra.__getitem__)
    own, usual = duration(per_step(worst, activity)), duration(_mean(others, activity))
    who = numbered("rank", (split.rank for split in slow))
    text = (
        f"{who.capitalize()} held the others back. Rank {worst.rank}, on node {worst.node} ({worst.host}), spent "
        f"{own} a step on {activity}, and the others {usual}."
    )
    check = (
        "its storage and its free cores" if activity == "data" else "its clocks, its cooling and what else runs there"
    )
    advice = f"Check {check}, or keep jobs off that host with cluster.affinity or the scheduler's exclusions."
    return f"Limited by {activity} on {who}", text, advice


def _network_advice(settings: Mapping[str, Any], is_tcp: bool) -> str:
    advice = "Raise train.batch_size or train.accumulation_steps, to exchange less for each sample."
    if settings.get("train.parallelism") == "fsdp" and settings.get("cluster.nodes", 1) > 1:
        advice += " train.parallelism=hybrid keeps most traffic inside a node."
    if is_tcp:
        advice += " Or use a faster network: see network.attachments, network.interfaces and network.rdma."
    return advice


def _compute_advice(settings: Mapping[str, Any]) -> str:
    if settings.get("cluster.accelerator") not in ("nvidia", "amd"):
        return "For more speed use GPUs (cluster.accelerator), or more machines (cluster.nodes)."
    options = {
        "train.precision=bf16": settings.get("train.precision") == "fp32",
        "train.compile=true": not settings.get("train.compile"),
        "train.gradient_checkpointing=false": settings.get("train.gradient_checkpointing"),
    }
    tries = "".join(f", or try {option}" for option, applies in options.items() if applies)
    return f"For more speed raise cluster.nodes{tries}."
