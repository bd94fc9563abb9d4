"""Runs contenders in turns, so that a noisy machine disturbs them alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 5

# Does the work once, and says how many items that was. Where starting is not part of it, also how many seconds.
Work = Callable[[], int | tuple[int, float]]


def rate(work: Work) -> float:
    began = time.perf_counter()
    done = work()
    return done[0] / done[1] if isinstance(done, tuple) else done / (time.perf_counter() - began)


def compare(
    name: str, ours: Work, peers: dict[str, Work], *, in_seconds: bool = False, rounds: int = ROUNDS
) -> dict[str, Any]:
    """A row with our median rate or time, and that of the best peer setting."""
    rates: dict[str, list[float]] = {who: [] for who in ("ours", *peers)}
    for _ in range(rounds):
        for who, work in {"ours": ours, **peers}.items():
            rates[who].append(1 / rate(work) if in_seconds else rate(work))
    medians = {who: statistics.median(values) for who, values in rates.items()}
    best = (min if in_seconds else max)(peers, key=medians.__getitem__)
    for who, values in rates.items():
        form, unit = (".3f", " s") if in_seconds else (",.0f", "/s")
        print(f"{name:12} {who:40} {medians[who]:10{form}}{unit} ({min(values):{form}} to {max(values):{form}})")
    print(f"{name:12} ratio to {best}: {medians['ours'] / medians[best]:.2f}\n", flush=True)
    return {
        "name": name,
        "ours": medians["ours"],
        "peer": medians[best],
        "peer_name": best,
        "ratio": medians["ours"] / medians[best],
        "rounds": rates,
    }
