"""The quick way with ordinary JPEGs. Where a function here gives no answer, Pillow decides."""

import functools
import re
import struct
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from trainlane.data.images.source import Pixels

ORIENTATION = 0x0112  # EXIF's tag
_BASELINE, _PROGRESSIVE, _APP1, _SCAN = 0xFFC0, 0xFFC2, 0xFFE1, 0xFFDA
_END = 0xD9
_NO_MARKERS = b"\xff" + bytes(range(0xD0, 0xD8))  # besides 0, what may follow 0xFF inside a scan
_TURNED_IN_XMP = re.compile(rb'tiff:Orientation(="|>)[2-8]')


class Header(NamedTuple):
    height: int  # as stored, before it is turned upright
    width: int
    channels: int
    orientation: int
    is_sequential: bool  # one scan holds the whole image, from the top down
    size_at: int
    scan_at: int

    @property
    def upright(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def _orientation(segment: bytes) -> int:
    exif = Image.Exif()
    try:
        exif.load(segment)
        value = exif.get(ORIENTATION)
    except Exception:  # viewers show a photo whatever state its EXIF is in
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def header(content: bytes | memoryview) -> Header | None:
    """The header of an 8-bit grey or colour JPEG."""
    if content[:3] != b"\xff\xd8\xff":
        return None
    at, frame, orientation = 2, None, 0
    while at + 10 < len(content):
        marker, length = struct.unpack_from(">HH", content, at)
        end = at + 2 + length
        if marker >> 8 != 0xFF or marker == 0xFFFF:
            return None
        if marker in (_BASELINE, _PROGRESSIVE):
            frame = marker, at + 5, *struct.unpack_from(">BHHB", content, at + 4)
        elif marker == _APP1:
            segment = bytes(content[at + 4 : end])
            if segment.startswith(b"Exif\0\0"):
                orientation = orientation or _orientation(segment)
            elif _TURNED_IN_XMP.search(segment):
                return None
        elif marker == _SCAN and frame:
            kind, size_at, bits, height, width, channels = frame
            if bits != 8 or channels not in (1, 3) or not 0 < min(height, width) <= max(height, width) <= 65500:
                return None
            is_sequential = kind == _BASELINE and content[at + 4] == channels
            return Header(height, width, channels, orientation or 1, is_sequential, size_at, end)
        at = end
    return None


def is_whole(content: bytes, head: Header) -> bool:
    """Whether it is sure to decode. Only bad tables, a stray marker or a missing end stop a decoder,
    and finding those is far quicker than decoding."""
    if not head.is_sequential or head.scan_at + 2 > len(content):
        return False
    scan = np.frombuffer(content, np.uint8, offset=head.scan_at)
    markers = scan[1:] != 0
    markers &= scan[:-1] == 0xFF
    first = int(markers.argmax())  # in most files the only one
    is_end = markers[first] and scan[first + 1] == _END
    if not is_end and scan[1:][markers].tobytes().translate(None, _NO_MARKERS)[:1] != bytes([_END]):
        return False
    return _has_good_tables(content[: head.size_at] + b"\0\1\0\1" + content[head.size_at + 4 : head.scan_at])


@functools.lru_cache(maxsize=32)
def _has_good_tables(start: bytes) -> bool:
    """Of a header that was made to say one pixel. Most files of a dataset share a few."""
    try:
        simplejpeg.decode_jpeg(start + b"\0\xff\xd9", strict=False)
    except ValueError:
        return False
    return True


def scale_within(ratio: float) -> int:
    """The largest factor by which `decode` can shrink that is at most `ratio`, or else 1."""
    return next((factor for factor in (8, 4, 2) if factor <= ratio), 1)


def turned(pixels: Pixels, orientation: int) -> Pixels:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _decode(
    content: bytes | bytearray | memoryview, head: Header, channels: int, shrink: int, **options: Any
) -> Pixels | None:
    if channels < head.channels:
        return None
    if shrink > 1:
        options |= {"min_height": -(-head.height // shrink), "min_width": -(-head.width // shrink)}
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(content, "GRAY" if channels == 1 else "RGB", strict=False, **options)
    except ValueError:
        return None
    return pixels


def decode(content: bytes | memoryview, head: Header, channels: int, *, shrink: int = 1) -> Pixels | None:
    """The upright image at 1/`shrink` of its size (1, 2, 4 or 8). The pixels are Pillow's."""
    pixels = _decode(content, head, channels, shrink)
    return None if pixels is None else turned(pixels, head.orientation)


def decode_crop(
    content: bytes | memoryview, head: Header, channels: int, box: tuple[int, int, int, int], shrink: int
) -> Pixels | None:
    """The upright image's (top, left, height, width), likewise, but with colour not smoothed between its samples.

    Huffman codes cannot be skipped. But a decoder stops at the header's height, which is lowered to the crop's end.
    """
    top, left, height, width = box
    rows, columns = slice(top // shrink, (top + height) // shrink), slice(left // shrink, (left + width) // shrink)
    whole = np.empty((-(-head.height // shrink), -(-head.width // shrink), channels), np.uint8)
    patched = bytearray(content)
    if head.is_sequential:
        stored = columns if head.orientation > 4 else rows
        needed = len(whole) - stored.start if head.orientation in (3, 4, 6, 7) else stored.stop
        head = head._replace(height=min(needed * shrink, head.height))
        struct.pack_into(">H", patched, head.size_at, head.height)
    if _decode(patched, head, channels, shrink, fastupsample=True, buffer=whole) is None:
        return None
    return turned(whole, head.orientation)[rows, columns]
