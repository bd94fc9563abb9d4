"""Runs contenders in turns, so that a noisy machine disturbs them alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 3

Work = Callable[[], int]  # does the work once, and says how many items that was


def rate(work: Work) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def compare(name: str, ours: Work, peers: dict[str, Work]) -> dict[str, Any]:
    """A row with our median rate, and that of the best peer setting."""
    rates: dict[str, list[float]] = {who: [] for who in ("ours", *peers)}
    for _ in range(ROUNDS):
        for who, work in {"ours": ours, **peers}.items():
            rates[who].append(rate(work))
    medians = {who: statistics.median(values) for who, values in rates.items()}
    best = max(peers, key=medians.__getitem__)
    for who, values in rates.items():
        print(f"{name:12} {who:32} {medians[who]:10,.0f}/s ({min(values):,.0f} to {max(values):,.0f})")
    print(f"{name:12} ratio to {best}: {medians['ours'] / medians[best]:.1f}\n", flush=True)
    return {
        "name": name,
        "ours": medians["ours"],
        "peer": medians[best],
        "peer_name": best,
        "ratio": medians["ours"] / medians[best],
        "rounds": rates,
    }
