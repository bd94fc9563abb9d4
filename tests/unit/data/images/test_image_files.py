"""Image files as cameras, scanners and editors write them."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.samples import photo, saved
from trainlane.data.images import codec, jpeg
from trainlane.errors import InputError


def seen(content):
    stored = codec.encode(content, "x")
    pixels = codec.decode(stored.content, "x", 3)
    assert pixels.shape[:2] == stored.shape[:2]
    return pixels.astype(int)


def with_orientation(value):
    exif = Image.Exif()
    exif[jpeg.ORIENTATION] = value
    return exif


@pytest.mark.parametrize("size", [(40, 30), (200, 150)])
@pytest.mark.parametrize(
    "case",
    [
        *("JPEG RGB", "JPEG L", "JPEG CMYK", "PNG RGB", "PNG L", "PNG P", "PNG RGBA", "PNG LA", "PNG 1", "WEBP RGB"),
        *("WEBP RGBA", "BMP RGB", "BMP P", "TIFF RGB", "TIFF CMYK", "TIFF RGBA", "GIF P", "PPM RGB"),
    ],
)
def test_each_format_and_mode_gives_the_picture(case, size):
    kind, mode = case.split()
    image = photo(*size).convert(mode)
    assert (
        np.abs(
            seen(saved(image, kind, quality=95) if kind in ("JPEG", "WEBP") else saved(image, kind))
            - np.asarray(image.convert("RGB"))
        ).mean()
        < 4
    )


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_and_not_clipped(kind, order):
    image = Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], order))
    assert seen(saved(image, kind))[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(kind, orientation):
    image, exif = photo(140, 40), with_orientation(orientation)
    content = saved(image, kind, exif=exif)
    image.info["exif"] = exif.tobytes()
    assert np.abs(seen(content) - np.asarray(ImageOps.exif_transpose(image))).mean() < 5


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_broken_exif_does_not_lose_the_photo(mode):
    assert seen(saved(photo().convert(mode), "JPEG", exif=b"Exif\0\0garbage")).shape == (150, 200, 3)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_jpegs_pass_through_and_decode_as_pillow_does(options):
    content = saved(photo(203, 151), "JPEG", **options) + b"what a camera appends \xff\xd8" * 9
    assert codec.encode(content, "x").content == content
    assert np.array_equal(seen(content), Image.open(io.BytesIO(content)))
    assert jpeg.is_whole(content, jpeg.header(content)) == ("progressive" not in options)


JPEG = saved(photo(48, 40), "JPEG")


@given(st.integers(0, len(JPEG) - 40))
def test_a_cut_jpeg_is_refused(length):
    with pytest.raises(InputError, match="x cannot be read"):
        codec.encode(JPEG[:length], "x")


@settings(max_examples=400)
@given(st.integers(0, len(JPEG) - 1), st.binary(min_size=1, max_size=3) | st.sampled_from([b"\xff\xc4", b"\xff\xd8"]))
def test_a_jpeg_that_passes_the_check_never_fails_in_training(at, noise):
    try:
        stored = codec.encode(JPEG[:at] + noise + JPEG[at + len(noise) :], "x")
    except InputError:
        return
    assert codec.decode(stored.content, "x", 3).shape[:2] == stored.shape[:2]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header():
    png = bytearray(saved(photo(8, 8), "PNG"))
    for side in (16_000, 1 << 30):
        struct.pack_into(">II", png, 16, side, side)
        struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
        with pytest.raises(InputError, match="over 250,000,000 pixels"):
            codec.encode(bytes(png), "x")
    at = jpeg.header(JPEG).size_at
    with pytest.raises(InputError, match="over 250,000,000 pixels"):
        codec.encode(JPEG[:at] + struct.pack(">HH", 20_000, 20_000) + JPEG[at + 4 :], "x")


def test_pixels_of_unknown_range_are_refused():
    for values in (np.ones((2, 2), np.float32), np.full((2, 2), -1000, np.int32)):
        with pytest.raises(InputError, match="range is unknown"):
            codec.encode(saved(Image.fromarray(values), "TIFF"), "x")
