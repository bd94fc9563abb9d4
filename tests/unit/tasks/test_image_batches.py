"""Batches on the host and on the device. What needs a GPU is skipped without one; the rest of its path runs here."""

import functools
import io

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image, ImageOps

from tests.support import samples
from trainlane.data.images import jpeg
from trainlane.data.order import Order, mix
from trainlane.data.shards.reader import SplitReader
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.tasks.base import Context
from trainlane.tasks.image_classification import nvjpeg, on_device, transforms
from trainlane.tasks.image_classification.task import ImageClassification
from trainlane.training.loader import BatchLoader
from trainlane.training.world import World
from trainlane.workspace import Workspace

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
SIDE = 32


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = [
        ("RGB", "JPEG", {}),
        ("L", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"exif": turned}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {}),
    ]
    files = {
        f"{number % 2}/{number}.jpg": samples.saved(
            samples.photo(60 + 21 * number, 250, number).convert(mode), kind, **how
        )
        for number, (mode, kind, how) in enumerate(kinds * 4)
    }
    root = tmp_path_factory.mktemp("photos")
    return samples.prepared(samples.write(root / "in", files), Workspace.at(root / "workspace"))


def task_on(device, dataset, *overrides):
    settings = load("quickstart", [f"data.image_size={SIDE}", "data.augment=crop-flip", *overrides])
    return ImageClassification(Context(settings, samples.manifest(dataset), None, torch.device(device)))


def plain_crops(batch, seeds):
    """The same crops with Pillow alone, from whole images."""
    for row, draws in enumerate(transforms.crop_draws(seeds)):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(batch.content(row)))).convert("RGB")
        top, left, height, width = transforms.crop_box(image.height, image.width, draws)
        crop = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.BILINEAR)
        yield np.asarray(ImageOps.mirror(crop) if transforms.mirrored(seeds)[row] else crop, float)


@pytest.mark.parametrize("decoder", ["cpu", "gpu"])
@pytest.mark.parametrize("device", DEVICES)
def test_quick_crops_show_what_plain_ones_do(photos, device, decoder):
    batch = samples.everything(photos)
    seeds = mix(batch.ids)
    pixels = task_on(device, photos, f"data.decoder={decoder}").collate(batch, seeds)["pixels"].cpu().numpy()
    errors = [np.abs(one - other).mean() for one, other in zip(pixels, plain_crops(batch, seeds), strict=True)]
    assert max(errors) < 7 and np.mean(errors) < 2.5  # at a reduced scale, a crop's edge may move by a pixel


@pytest.mark.parametrize("device", DEVICES)
def test_the_devices_decoder_takes_ordinary_jpegs_and_leaves_the_rest(photos, device):
    batch = samples.everything(photos)
    seeds = mix(batch.ids)
    into = torch.zeros((len(batch), SIDE, SIDE, 3), dtype=torch.uint8, device=device)
    done = on_device.decode_crops(batch, transforms.crop_draws(seeds), transforms.mirrored(seeds), into)
    assert 6 <= len(done) <= 8
    for row, plain in enumerate(plain_crops(batch, seeds)):
        assert np.abs(into[row].cpu().numpy() - plain * (row in done)).mean() < 2


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"restart_marker_rows": 1}, {"progressive": True}]
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_only_down_to_a_crop_changes_none_of_its_pixels(orientation, options):
    """A continued run must get the pixels that it would have had when all rows were decoded."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    for mode, colours in (("RGB", "RGB"), ("L", "RGB"), ("L", "GRAY")):
        content = samples.saved(samples.photo(203, 157).convert(mode), "JPEG", exif=exif, **options)
        head = jpeg.header(content)
        for shrink, draws in zip([1, 2, 4, 8] * 3, transforms.crop_draws(mix(np.arange(12), orientation)), strict=True):
            top, left, rows, columns = box = transforms.crop_box(*head.upright, draws)
            least = {"min_height": -(-157 // shrink), "min_width": -(-203 // shrink)}
            whole = jpeg.turned(simplejpeg.decode_jpeg(content, colours, fastupsample=True, **least), orientation)
            expected = whole[top // shrink : (top + rows) // shrink, left // shrink : (left + columns) // shrink]
            assert np.array_equal(jpeg.decode_crop(content, head, whole.shape[2], box, shrink), expected)


@pytest.mark.parametrize("shape", [(50, 70, 3), (SIDE, SIDE, 3), (SIDE, 9, 3), (1, 1, 3), (50, 20, 1)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_into_a_batch_gives_the_same_pixels(mode, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)[::-1]
    batch = torch.zeros((3, SIDE, SIDE, shape[2]), dtype=torch.uint8)
    transforms.resize_into(batch.permute(0, 3, 1, 2)[1:2], pixels, mode)
    assert np.array_equal(batch[1:2], transforms.resize(pixels[None], (SIDE, SIDE), mode)) and not batch[::2].any()


def test_a_large_batch_is_normalised_as_its_images_are():
    steps = transforms.Preprocessing(size=(200, 200), resize_shorter=None, channels=3, mean=[0, 0.5, 1], std=[1, 2, 3])
    normalise, batch = transforms.Normalise(steps), torch.randint(256, (7, 200, 200, 3), dtype=torch.uint8)
    assert torch.equal(normalise(batch), torch.cat([normalise(image) for image in batch.split(1)]))


@pytest.fixture
def as_if_on_a_gpu(photos, monkeypatch):
    """The GPU's path through the same library's decoder for the CPU."""
    monkeypatch.setattr(nvjpeg, "_refused", nvjpeg.Fallback())
    monkeypatch.setattr(on_device, "_unsuited", nvjpeg.Fallback())
    task, batch = task_on("cpu", photos), samples.everything(photos)
    on_host = task.collate(batch, mix(batch.ids))["pixels"]
    task._batcher._decodes_there = True
    return lambda: (task.collate(batch, mix(batch.ids))["pixels"] - on_host.float()).abs().mean()


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_images_that_the_gpu_leaves_to_the_host_are_warned_of(as_if_on_a_gpu, capsys):
    assert all(0 < as_if_on_a_gpu() < 2 for _ in range(11))
    said = "".join(capsys.readouterr())
    assert said.count("the host decodes") == 2 and "(1 such batch so far)" in said and "(10 such batches" in said


def test_a_refused_batch_is_warned_of_and_a_broken_decoder_stops_the_run(as_if_on_a_gpu, monkeypatch, capsys):
    def decoder(most, contents, **_):
        if len(contents) > most:
            raise RuntimeError("nvjpegDecodeBatched failed: 4")
        return []

    monkeypatch.setattr(nvjpeg, "_decoder", lambda: functools.partial(decoder, 1))
    assert as_if_on_a_gpu() == 0 and "nvJPEG refused: nvjpegDecodeBatched failed: 4" in "".join(capsys.readouterr())
    monkeypatch.setattr(nvjpeg, "_decoder", lambda: functools.partial(decoder, 0))
    with pytest.raises(InputError, match="cannot decode any JPEG"):
        as_if_on_a_gpu()


def test_a_run_without_a_gpu_says_once_that_the_host_decodes(photos, capsys):
    task, batch = task_on("cpu", photos, "data.decoder=gpu"), samples.everything(photos)
    for _ in range(2):
        task.collate(batch, mix(batch.ids))
    assert "".join(capsys.readouterr()).count("data.decoder=gpu has no effect, as this run has no NVIDIA GPU") == 1


@pytest.mark.parametrize("shape", [(28, 28, 1), (9, 20, 3)])
@pytest.mark.parametrize(("crop", "flip"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("device", DEVICES)
def test_augmentation_is_the_same_on_the_device(device, crop, flip, shape):
    batch, seeds = np.random.default_rng(0).integers(1, 256, (200, *shape), np.uint8), mix(np.arange(200))
    there = on_device.augment(torch.from_numpy(batch).to(device), seeds, crop=crop, flip=flip)
    here = transforms.pad_crop(batch, seeds) if crop else batch
    assert np.array_equal(there.cpu(), transforms.flip(here, seeds) if flip else here)


@pytest.mark.parametrize("rank", [0, 1])
def test_batches_that_are_made_together_equal_those_made_one_by_one(space, digits, rank):
    dataset = samples.prepared(digits, space)
    reader = SplitReader(dataset, "train")

    def parts(at_once):
        task = task_on("cpu", dataset, "data.augment=crop-flip")
        task.collates_at_once = at_once
        order = Order(reader.split.samples, reader.sample_bytes, 10, 0)  # 103 samples leave some parts empty
        loader = BatchLoader(reader, order, task, World(rank, 3, torch.device("cpu"), torch.float32, 2), 2)
        steps = loader.steps(range(3, 25))
        return [[(part.is_real, *(t.tolist() for t in part.batch.values())) for part in step] for step in steps]

    alone = parts(1)
    assert parts(7) == parts(1000) == alone and len(alone) == 22
    assert not all(part[0] for step in alone for part in step)


@needs_gpu
@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("small", [True, False])
def test_batches_reach_a_busy_gpu_intact_without_making_the_host_wait(space, digits, photos, small, threads):
    dataset = samples.prepared(digits, space) if small else photos
    reader = SplitReader(dataset, "train")

    def batches(device):
        world = World(0, 1, torch.device(device), torch.float32, threads)
        loader = BatchLoader(
            reader, Order(reader.split.samples, reader.sample_bytes, 4, 0), task_on(device, dataset), world, 4
        )
        for (part,) in loader.steps(range(40)):
            pixels = loader.to_device(part)["pixels"]
            if device != "cpu":
                torch.cuda._sleep(10**7)  # the loader runs ahead, and would reuse memory that is still needed
            yield pixels.clone()

    torch.cuda.set_sync_debug_mode("error")
    try:
        there = list(batches("cuda:0"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(one.cpu(), other) for one, other in zip(there, batches("cpu"), strict=True))
