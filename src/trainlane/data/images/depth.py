"""How images of more than 8 bits become 8. Cameras and scanners seldom use all 16 that their files have room for."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

PixelRange = tuple[float, float]  # the values that become black and white

_FULL = 65535
_SENSOR_BITS = (8, 10, 12, 14)
_FEW_LEVELS = 24
_FIX = "Set data.pixel_range=[BLACK,WHITE]"


class Levels(NamedTuple):
    """Of one image. The first two leave out the odd dead or hot pixel."""

    low: float
    high: float
    highest: float


def _with_args(tile: Any, args: Any) -> Any:
    return tile._replace(args=args) if hasattr(tile, "_replace") else (*tile[:3], args)


def read_low_bytes(image: ImageFile.ImageFile) -> bool:
    """Pillow keeps the high bytes of 16-bit colour. Told the other byte order before loading, it keeps the low ones."""
    tiles = []
    for tile in image.tile:
        mode, *rest = tile[3] if isinstance(tile[3], tuple) else (tile[3],)
        if mode not in [f"{bands};16{order}" for bands in ("RGB", "RGBA", "RGBX") for order in "BLN"]:
            return False
        is_little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
        other = mode[:-1] + ("B" if is_little else "L")
        tiles.append(_with_args(tile, (other, *rest) if rest else other))
    image.tile = tiles
    return bool(tiles)


def levels_of(values: NDArray[Any]) -> Levels:
    step = max(min(values.shape[:2]) // 64, 1)
    low, high = np.percentile(np.nan_to_num(values[::step, ::step]), [1, 99])
    return Levels(float(low), float(high), float(values.max()))


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> Image.Image:
    if pixel_range:
        black, white = pixel_range
        scaled = (np.nan_to_num(values.astype(np.float32), nan=black) - black) * (255 / (white - black))
        return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if values.dtype.kind == "f":
        raise ValueError(f"its pixels are floating-point numbers, whose range is unknown. {_FIX}")
    if values.min() < 0 or values.max() > _FULL:
        raise ValueError(f"its pixels are negative or wider than 16 bits, so their range is unknown. {_FIX}")
    return Image.fromarray((values >> 8).astype(np.uint8))  # Pillow's own conversion would clip, not scale


def range_of(levels: Sequence[Levels]) -> PixelRange | None:
    """That of the fewest usual bits that hold every image. None where that is all 16."""
    highest = max((image.highest for image in levels), default=_FULL)
    return next(((0, 2**bits - 1) for bits in _SENSOR_BITS if highest < 2**bits), None)


def review(levels: Sequence[Levels], pixel_range: PixelRange | None) -> tuple[list[str], list[str]]:
    """A note on the scaling, and a warning if most images lose their detail by it."""
    if not levels:
        return [], []
    black, white = pixel_range or (0, _FULL)
    notes = [f"images of more than 8 bits are scaled so that {black:g} is black and {white:g} white"]
    lows, highs, _ = np.array(levels).T
    kept = np.median(highs.clip(black, white) - lows.clip(black, white)) * 255 / (white - black)
    low, high = np.percentile(lows, 5), np.percentile(highs, 95)
    if kept >= _FEW_LEVELS or np.median(highs - lows) * 255 <= 2 * kept * (high - low):
        return notes, []  # another range would not help
    low, high = (round(value) if high - low > 100 else value for value in (low, high))
    return notes, [
        f"16-bit values are lost: a typical image keeps only {kept + 1:.0f} of 256 grey levels, as most values lie "
        f"from {low:g} to {high:g}. Set data.pixel_range=[{low:g},{high:g}]"
    ]
