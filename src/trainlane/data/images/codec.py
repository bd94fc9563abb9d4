"""How an image file becomes a shard member, and how either becomes pixels.

A JPEG passes through untouched. Any other small image is stored as raw PGM or PPM, which a whole
batch can be cut from without decoding. A large one passes through if it is a plain PNG or WebP, and
is otherwise stored as PNG. One that is shrunk to `max_side` becomes a JPEG, unless it would have been raw.

An image's id is a hash of a JPEG's bytes, or else of its pixels. Splits follow from it, so it must not change.
"""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from trainlane.data.images import depth, jpeg, shrink
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.source import Pixels, Unreadable
from trainlane.data.splits import SampleIds

SMALL = 128  # the longest side of a small image
MAX_PIXELS = 250_000_000
JPEG_START = b"\xff\xd8\xff"
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # Pillow runs programs for some others
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels"

Shape = tuple[int, int, int]  # height, width, channels


@dataclass(frozen=True)
class Encoded:
    extension: str
    content: bytes
    shape: Shape
    id: int
    levels: depth.Levels | None = None  # of an image that had more than 8 bits
    original_side: int = 0  # the longer side of an image that was shrunk

    @property
    def is_raw(self) -> bool:
        return self.extension in ("pgm", "ppm")


def raw_header(shape: Shape) -> tuple[str, bytes]:
    """The extension and header of a raw image."""
    height, width, channels = shape
    extension, magic = ("pgm", 5) if channels == 1 else ("ppm", 6)
    return extension, b"P%d\n%d %d\n255\n" % (magic, width, height)


def _jpeg_id(content: bytes) -> int:
    """The hash that the source's digest has taken of the file already."""
    return xxh3_128_intdigest(content) % 2**64


def pixel_ids(images: Pixels) -> SampleIds:
    """Of an array of equally sized images."""
    rows = np.ascontiguousarray(images).reshape(len(images), -1)
    hashes = map(xxh3_64_intdigest, rows.view(f"V{rows.shape[1]}").ravel().tolist())
    return np.fromiter(hashes, np.uint64, len(rows)) ^ np.uint64(xxh3_64_intdigest(raw_header(images.shape[1:])[1]))


@functools.cache
def _configure_pillow() -> None:
    """Its limit lies below what some phones take, and its remarks on metadata concern no pixel.

    Both settings are the process's, and threads decode side by side, so neither can be restored after each image.
    """
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", module=r"PIL\.")


@contextlib.contextmanager
def _opened(content: bytes | memoryview, name: object) -> Iterator[ImageFile.ImageFile]:
    """Its pixels are yet to be loaded."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        yield image
    except UnidentifiedImageError:
        known = "it is not JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF or PPM, or its header is damaged"
        raise Unreadable(name, known if len(content) else "it is empty") from None
    except Image.DecompressionBombError:
        raise Unreadable(name, _TOO_LARGE) from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise Unreadable(name, error) from None


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # viewers show a photo whatever state its EXIF is in
        if image.getexif().get(jpeg.ORIENTATION, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _deep_values(image: Image.Image, content: bytes | memoryview) -> NDArray[Any] | None:
    """The pixels of an image that has more than 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.mode in ("RGB", "RGBA") and bytes(content[:2]) in (b"\x89P", b"II", b"MM"):
        low = Image.open(io.BytesIO(content), formats=_FORMATS)
        if depth.read_low_bytes(low):
            return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(_upright(low)))[..., :3]
    return None


def _as_seen(image: Image.Image, values: NDArray[Any] | None, pixel_range: PixelRange | None) -> Image.Image:
    """In 8-bit grey or RGB, as a viewer shows it."""
    if values is not None and (pixel_range or values.ndim == 2):
        return depth.to_8_bits(values, pixel_range)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def plain_header(content: bytes | memoryview) -> jpeg.Header | None:
    _configure_pillow()  # it reads the EXIF
    head = jpeg.header(content)
    return head if head and head.height * head.width <= MAX_PIXELS else None


def size_of(content: memoryview) -> tuple[int, int]:
    """From the header alone, so EXIF may yet turn it."""
    _configure_pillow()
    with _opened(content, "A sample") as image:
        return image.size


def decode(
    content: bytes | memoryview,
    name: object,
    channels: int,
    *,
    is_checked: bool = True,
    pixel_range: PixelRange | None = None,
) -> Pixels:
    """The upright image, as (height, width, channel). `is_checked` says that it has been through `encode`."""
    head = plain_header(content)
    is_whole = head and (is_checked or jpeg.is_whole(bytes(content), head))  # the quick decoder fills in a cut file
    if head and is_whole and (pixels := jpeg.decode(content, head, channels)) is not None:
        return pixels
    with _opened(content, name) as original:
        image, mode = _upright(original), "L" if channels == 1 else "RGB"
        values = _deep_values(image, content) if pixel_range or image.mode[0] in "IF" else None
        image = _as_seen(image, values, pixel_range)
        return np.array(image if image.mode == mode else image.convert(mode)).reshape(image.height, image.width, -1)


def _shape(image: Image.Image) -> Shape:
    return image.height, image.width, len(image.mode)


def _shrunk(image: Image.Image, original: Encoded) -> Encoded:
    """The stored form of `image`, which is `original` made smaller."""
    shape, side = _shape(image), max(original.shape[:2])
    if original.is_raw:
        extension, header = raw_header(shape)
        content = header.replace(b"\n", b"\n# %s\n" % shrink.comment(original.id), 1) + image.tobytes()
    else:
        is_photo = original.extension == "jpg" and min(image.size) > SMALL
        extension, content = "jpg", shrink.as_jpeg(image, original.id, is_photo=is_photo)
    return Encoded(extension, content, shape, original.id, original.levels, side)


def shrink_pixels(pixels: Pixels, max_side: int) -> Encoded:
    """For an image of an array, which has no file."""
    original = Encoded(raw_header(pixels.shape)[0], b"", pixels.shape, int(pixel_ids(pixels[None])[0]))
    return _shrunk(shrink.resized(shrink.from_pixels(pixels), max_side), original)


def encode(
    content: bytes,
    name: object,
    *,
    in_place: bool = False,
    pixel_range: PixelRange | None = None,
    max_side: int | None = None,
) -> Encoded:
    """Check an image, and give its stored form. One that stays `in_place` is only checked."""
    head = plain_header(content)
    if head and jpeg.is_whole(content, head):
        whole = Encoded("jpg", content, (*head.upright, head.channels), _jpeg_id(content))
        if not max_side or max(head.upright) <= max_side:
            return whole
        if small := shrink.resized_jpeg(content, head, max_side):
            return _shrunk(small, whole)
    with _opened(content, name) as original:
        image = _upright(original)
        values = _deep_values(image, content)
        image = _as_seen(image, values, pixel_range)
    levels = None if values is None else depth.levels_of(values)
    shape, kind = _shape(image), str(original.format).lower()
    small = shrink.resized(image, max_side) if max_side and max(image.size) > max_side else None
    if kind in ("jpeg", "mpo"):
        whole = Encoded("jpg", content, shape, _jpeg_id(content))
        return _shrunk(small, whole) if small else whole
    (extension, header), pixels = raw_header(shape), image.tobytes()
    unscaled = pixels if values is None else values.astype("<f4").tobytes()  # the range may change as data grows
    encoded = functools.partial(
        Encoded, shape=shape, id=xxh3_64_intdigest(unscaled) ^ xxh3_64_intdigest(header), levels=levels
    )
    if small:
        return _shrunk(small, encoded(extension if max(image.size) <= SMALL else "png", b""))
    if max(image.size) <= SMALL and (not in_place or header + pixels == content):
        return encoded(extension, header + pixels)
    if in_place:
        return encoded("", content)
    if image is original and kind in ("png", "webp"):
        return encoded(kind, content)
    png = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(png, "PNG", compress_level=1)  # the copy sheds the metadata
    return encoded("png", png.getvalue())


def identify(content: bytes, pixel_range: PixelRange | None) -> int:
    """The id that `encode` gives, without checking a JPEG."""
    if content.startswith(JPEG_START):
        return _jpeg_id(content)
    return encode(content, "A sample", in_place=True, pixel_range=pixel_range).id
