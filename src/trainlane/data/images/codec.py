"""How an image file becomes a shard member, and how either becomes pixels.

A JPEG passes through untouched. Any other small image is stored as raw PGM or PPM, which a whole
batch can be cut from without decoding. Any other large one is stored as PNG.
"""

import io
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trainlane.errors import InputError

SMALL = 128  # the longest side of a small image
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "AVIF",
    "BMP",
    "GIF",
    "TIFF",
    "PPM",
)  # Pillow runs programs for some others
_ORIENTATION = 0x0112

Shape = tuple[int, int, int]  # height, width, channels


@dataclass(frozen=True)
class Encoded:
    extension: str
    content: bytes
    shape: Shape


def raw_header(shape: Shape) -> tuple[str, bytes]:
    """The extension and header of a raw image."""
    height, width, channels = shape
    extension, magic = ("pgm", 5) if channels == 1 else ("ppm", 6)
    return extension, b"P%d\n%d %d\n255\n" % (magic, width, height)


def _open(content: bytes | memoryview) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=_FORMATS)


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit grey or RGB, as a viewer shows it."""
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip, not scale
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def decode(content: bytes | memoryview, name: str) -> Image.Image:
    try:
        image = _as_seen(_open(content))
        image.load()
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise _unreadable(name, error) from None
    return image


def _unreadable(name: str, error: Exception) -> InputError:
    reason = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
    return InputError(f"{name} cannot be read as an image: {reason}. Mend or remove it.")


def encode(content: bytes, name: str) -> Encoded:
    try:
        with warnings.catch_warnings(action="ignore"):
            original = _open(content)
            if original.format in ("JPEG", "MPO"):
                width, height = original.size
                if original.getexif().get(_ORIENTATION, 1) > 4:
                    width, height = height, width
                if b"\xff\xd9" not in content[-64:]:  # cut short, or only followed by a camera's extras?
                    original.load()
                return Encoded("jpg", content, (height, width, 1 if original.mode == "L" else 3))
            image = _as_seen(original)
            image.load()
    except Exception as error:
        raise _unreadable(name, error) from None
    shape = (image.height, image.width, len(image.mode))
    if max(image.size) <= SMALL:
        extension, header = raw_header(shape)
        return Encoded(extension, header + image.tobytes(), shape)
    if image is original and original.format == "PNG":
        return Encoded("png", content, shape)
    png = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(png, "PNG", compress_level=1)  # the copy sheds the metadata
    return Encoded("png", png.getvalue(), shape)
