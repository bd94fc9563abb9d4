"""Model FLOPs for the rows in which our loop takes turns."""

from typing import Any

from trainlane.report.utilisation import peak, rate_text
from trainlane.workspace import AttemptFolder
from trainlane.workspace.observations import Observations


def with_flops(row: dict[str, Any], attempt: AttemptFolder, items_per_step: float) -> dict[str, Any]:
    """Our rank's count, at the row's rates. Its own stopwatch has run through the others' turns too."""
    (split,) = Observations(attempt).splits()
    most = peak(split.device, split.precision)
    rates = {who: row[who] * split.step_flops / items_per_step for who in ("ours", "peer")}
    for who, name in (("ours", "ours"), ("peer", row["peer_name"])):
        share = f", MFU {rates[who] / most:.1%}" if most else ""
        print(f"{row['name']:12} {name:40} {rate_text(rates[who])}{share}")
    return row | {"flops_per_second": rates, "mfu": {who: rate / most for who, rate in rates.items()} if most else None}
