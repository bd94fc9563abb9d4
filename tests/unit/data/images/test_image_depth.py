"""Images of more than 8 bits keep their signal."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.samples import manifest, prepared, saved, stored, tar_bytes, write
from trainlane.data.images import codec
from trainlane.errors import InputError

RAMP = np.arange(256).reshape(16, 16)


def folder_of(path, content, extension="png"):
    return write(path / "in", {f"{name}/{n}.{extension}": content for name in "ab" for n in range(2)})


def first(dataset, channels=1):
    pixel_range = manifest(dataset).details["pixel_range"]
    return codec.decode(stored(dataset)[0][0], "", channels, pixel_range=pixel_range).squeeze().astype(int)


def png(values):
    return saved(Image.fromarray(values.astype(np.uint16)), "PNG")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_range_becomes_all_grey_levels(space, tmp_path, bits):
    dataset = prepared(folder_of(tmp_path, png(np.round(RAMP * (2**bits - 1) / 255))), space)
    assert np.array_equal(first(dataset), RAMP)


def test_tars_that_stay_in_place_are_scaled_as_they_are_read(space, tmp_path):
    members = {f"{n}.{kind}": part for n in range(4) for kind, part in (("png", png(RAMP)), ("cls", b"%d" % (n % 2)))}
    assert np.array_equal(first(prepared(write(tmp_path, {"a.tar": tar_bytes(members, "w")}) / "a.tar", space)), RAMP)


def test_colour_keeps_its_low_bytes(space, tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    values = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=2)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    assert np.array_equal(first(prepared(folder_of(tmp_path, content), space), 3), values)


def test_a_narrow_band_is_warned_of_with_the_range_that_keeps_it(space, tmp_path):
    folder = folder_of(tmp_path, png(30000 + RAMP))
    assert any("data.pixel_range=[300" in warning for warning in manifest(prepared(folder, space)).warnings)
    dataset = prepared(folder, space, "data.pixel_range=[30000,30255]")
    assert np.array_equal(first(dataset), RAMP)
    assert not any("pixel_range" in warning for warning in manifest(dataset).warnings)


def test_floating_point_needs_its_range(space, tmp_path):
    folder = folder_of(tmp_path, saved(Image.fromarray((RAMP / 255).astype(np.float32)), "TIFF"), "tif")
    with pytest.raises(InputError, match=r"data\.pixel_range"):
        prepared(folder, space)
    assert np.array_equal(first(prepared(folder, space, "data.pixel_range=[0,1]")), RAMP)
