"""Small datasets in each format."""

import gzip
import io
import struct
import tarfile

import numpy as np
from PIL import Image

from trainlane import client
from trainlane.data.images import codec
from trainlane.data.shards.format import MANIFEST, Manifest
from trainlane.data.shards.reader import SplitReader


def pictures(count, side=12, classes=4, seed=0):
    """Noise with one bright band, whose height tells the class."""
    labels = np.arange(count) % classes
    images = np.random.default_rng(seed).integers(0, 100, (count, side, side), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[label * side // classes : (label + 1) * side // classes] += 150
    return images, labels.astype(np.uint8)


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def idx_folder(folder, train=103, test=31, zipped=True, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("t10k", test)):
        if count:
            images, labels = pictures(count, seed=seed + count)
            for name, array in (("images-idx3", images), ("labels-idx1", labels)):
                content = gzip.compress(idx_bytes(array), mtime=0) if zipped else idx_bytes(array)
                (folder / f"{split}-{name}-ubyte{'.gz' * zipped}").write_bytes(content)
    return folder


def class_folders(folder, counts, size=(16, 16), extension="png"):
    rng = np.random.default_rng(len(str(counts)))
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.{extension}")
    return folder


def tar_bytes(files, mode="w:gz"):
    """`files` maps names to contents, or to a TarInfo's attributes."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for key, value in content.items():
                    setattr(info, key, value)
                content = b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def extract(archive, folder):
    """Later Pythons warn unless a filter is named, and Debian's 3.11.2 has none."""
    archive.extraction_filter = getattr(tarfile, "data_filter", None)
    archive.extractall(folder)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def everything(dataset, split="train"):
    reader = SplitReader(dataset, split)
    return reader.read(np.arange(reader.split.samples))


def stored(dataset, split="train"):
    """Each sample's main member and label."""
    read = everything(dataset, split)
    return [(bytes(read.content(row)), int(read.labels[row])) for row in range(len(read))]


def prepared(source, space, *overrides):
    return client.prepare("quickstart", [f"data.source={source}", *overrides], workspace=space.root)


def manifest(dataset):
    return Manifest.load(dataset / MANIFEST)


def photo(width=200, height=150, seed=0):
    """Smooth colours with some grain."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(20, 230, (4, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.asarray(smooth) + rng.integers(-6, 7, (height, width, 1))).clip(0, 255).astype(np.uint8))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def dot(shade):
    """A PNG file of one grey, which `shades` finds again."""
    return saved(Image.new("L", (6, 6), shade), "PNG")


def shades(dataset, split="train"):
    """Each stored dot's class, by its shade."""
    classes = manifest(dataset).classes
    found = [(int(codec.decode(content, "", 1)[0, 0, 0]), classes[label]) for content, label in stored(dataset, split)]
    assert len(dict(found)) == len(found)
    return dict(found)


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()
