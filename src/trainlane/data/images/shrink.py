"""Shrinks images to `data.max_side`. Each keeps its original's id, in a comment of its header."""

import io
import re

import numpy as np
from PIL import Image

from trainlane.data.images import jpeg
from trainlane.data.images.source import Pixels

# Decoding takes time in proportion to the bytes. More are spent where each pixel counts: in a narrow image, and in one
# that was no JPEG, which may be a drawing or a scan.
_PHOTO = {"quality": 90, "subsampling": "4:2:0"}
_FINE = {"quality": 95, "subsampling": "4:4:4"}
_RESAMPLE = Image.Resampling.BICUBIC  # Pillow widens the filter as it shrinks, so this is antialiased
_DCT_MARGIN = 3  # DCT scaling only averages, which aliases. So this much of the shrinking is left to the filter
_COMMENT = re.compile(rb"shrunk from ([0-9a-f]{16})")
_COMMENT_WITHIN = 64  # bytes


def _size(width: int, height: int, max_side: int) -> tuple[int, int]:
    scale = max_side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def resized(image: Image.Image, max_side: int) -> Image.Image:
    return image.resize(_size(*image.size, max_side), _RESAMPLE)


def resized_jpeg(content: bytes, head: jpeg.Header, max_side: int) -> Image.Image | None:
    """Upright, and decoded no finer than it needs to be."""
    width, height = _size(head.width, head.height, max_side)
    factor = jpeg.scale_within(min(head.width / width, head.height / height) / _DCT_MARGIN)
    pixels = jpeg.decode(content, head._replace(orientation=1), head.channels, shrink=factor)
    if pixels is None:
        return None
    box = (0, 0, head.width / factor, head.height / factor)  # the last row and column may lie partly outside
    small = from_pixels(pixels).resize((width, height), _RESAMPLE, box)
    return Image.fromarray(jpeg.turned(np.asarray(small), head.orientation))


def from_pixels(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def comment(original: int) -> bytes:
    return b"shrunk from %016x" % original


def original_id(content: bytes | memoryview) -> int | None:
    found = _COMMENT.search(content[:_COMMENT_WITHIN])
    return int(found[1], 16) if found else None


def as_jpeg(image: Image.Image, original: int, *, is_photo: bool) -> bytes:
    stream = io.BytesIO()
    bare = Image.fromarray(np.asarray(image))  # the copy sheds the metadata
    bare.save(stream, "JPEG", comment=comment(original), **(_PHOTO if is_photo else _FINE))
    return stream.getvalue()
