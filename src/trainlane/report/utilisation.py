"""Model FLOPs utilisation (MFU): the FLOPs that the model needs, over what its GPUs could do in the same time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainlane.report import speed
from trainlane.workspace.observations import TimeSplit

# The makers' dense TFLOP/s for each device that torch sees, in 16 bits and in fp32. The first name that matches counts.
# For NVIDIA since the A100, fp32 is TF32, as our loop uses it. On AMD's MI300 and later that depends on the ROCm build.
_PEAKS: dict[str, tuple[float, float | None]] = {
    "GB200": (2500, 1250),
    "B200": (2250, 1125),
    "H[12]00 NVL": (835, 417),
    "H[18]00 PCIe": (756, 378),
    "G?H200|H[18]00": (989, 495),
    "L40S": (362, 183),
    "L40": (181, 90.5),
    "L4": (121, 60),
    "A[18]00": (312, 156),
    "A40": (149.7, 74.8),
    "A30": (165, 82),
    "A10": (125, 62.5),
    "V100-SXM2": (125, 15.7),
    "V100-PCIE": (112, 14),
    "T4": (65, 8.1),
    "MI300X|MI325X": (1307, None),
    "MI300A": (981, None),
    "MI250X": (191.5, 47.9),  # a card is two devices
    "MI250|MI210": (181, 45.3),
}
_SLICE = re.compile(r"\bMIG\b|-\d+[ABCQ]$")  # of a GPU, whose share of the peak is not known


def peak(device: str, precision: str) -> float | None:
    """In FLOP/s."""
    if _SLICE.search(device) or (precision == "bfloat16" and re.search(r"\b(V100|T4)\b", device)):
        return None
    for name, (narrow, wide) in _PEAKS.items():
        if re.search(rf"\b({name})\b", device):
            found = wide if precision == "float32" else narrow
            return found * 1e12 if found else None
    return None


def rate_text(flops: float) -> str:
    factor, prefix = next((pair for pair in ((1e12, "T"), (1e9, "G")) if flops >= pair[0]), (1e6, "M"))
    value = flops / factor
    return f"{value:,.0f} {prefix}FLOP/s" if value >= 100 else f"{value:.3g} {prefix}FLOP/s"


@dataclass(frozen=True)
class Utilisation:
    achieved: float  # FLOP/s for each rank
    peak: float | None
    splits: Sequence[TimeSplit]

    @property
    def share(self) -> float | None:
        """More than the peak shows that the count or the device is not what it seems."""
        return self.achieved / self.peak if self.peak and self.achieved <= self.peak else None

    def __str__(self) -> str:
        devices = " and ".join(sorted({split.device for split in self.splits}))
        if not devices:
            return f"The model did {rate_text(self.achieved)} for each rank."
        done, precision = f"{rate_text(self.achieved)} on each {devices}", self.splits[0].precision
        if self.share is None or self.peak is None:
            return f"The model did {done}, whose peak in {precision} is not known."
        return (
            f"Model FLOPs utilisation (MFU) was {self.share:.1%}: {done}, "
            f"whose dense peak in {precision} is {rate_text(self.peak)}."
        )


def of(splits: Sequence[TimeSplit]) -> Utilisation | None:
    """None where no FLOPs were counted, as for a script or in an earlier release."""
    flops = sum(split.step_flops for split in splits)
    seconds = sum(speed.per_step(split, *speed.STEP) for split in splits)
    if not flops > 0 or not seconds > 0:
        return None
    peaks = [found for split in splits if (found := peak(split.device, split.precision))]
    return Utilisation(flops / seconds, sum(peaks) / len(peaks) if len(peaks) == len(splits) else None, splits)
