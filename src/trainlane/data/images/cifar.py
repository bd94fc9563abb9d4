"""CIFAR-10 and CIFAR-100, as pickled batches and in binary form."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainlane.data.images.source import ImageSource, Labelled
from trainlane.errors import InputError

_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class Variant:
    train: str  # a pattern
    test: str
    meta: str
    names_file: str
    label_key: str
    names_key: str
    label_bytes: int


CIFAR10 = Variant("data_batch_[0-9]", "test_batch", "batches.meta", "batches.meta.txt", "labels", "label_names", 1)
CIFAR100 = Variant("train", "test", "meta", "fine_label_names.txt", "fine_labels", "fine_label_names", 2)


class _Inert:
    """Stands for NumPy's classes and functions in a pickle. It only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> Any:
        """The array, from what `ndarray.__reduce__` or protocol 5's `_frombuffer` recorded."""
        if self.state:
            _, shape, dtype, fortran, content = self.state
        else:
            content, dtype, shape, order = self.arguments[:4]
            fortran = order == "F"
        kind = _text(dtype.arguments[0])
        if kind not in ("u1", "i4", "i8"):
            raise ValueError(f"an array of type {kind}")
        return np.frombuffer(content, kind).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return type(name, (_Inert,), {})
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _unpickle(path: Path, *keys: str) -> list[Any]:
    content = path.read_bytes()
    try:
        # The unpickler would allocate whatever a length or a memo's index claims. This pass checks both.
        for code, argument, _ in pickletools.genops(content):
            if code.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError("it claims more objects than it can hold")
        batch = {_text(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}
        return [batch[key].array() if isinstance(batch[key], _Inert) else list(batch[key]) for key in keys]
    except Exception as error:  # a damaged pickle can raise almost anything
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a readable CIFAR pickle: {problem}.") from None


def read_batch(path: Path, variant: Variant) -> Labelled:
    if path.suffix == ".bin":
        values = np.fromfile(path, np.uint8)
        if not len(values) or len(values) % (variant.label_bytes + _PIXELS):
            raise InputError(f"{path} is cut short: {len(values):,} bytes are not a whole number of images.")
        rows = values.reshape(-1, variant.label_bytes + _PIXELS)
        pixels, labels = rows[:, variant.label_bytes :], rows[:, variant.label_bytes - 1].tolist()
    else:
        pixels, labels = _unpickle(path, "data", variant.label_key)
    if (
        not isinstance(pixels, np.ndarray)
        or (pixels.dtype.name, pixels.shape) != ("uint8", (len(labels), _PIXELS))
        or not all(isinstance(label, int | np.integer) and 0 <= label < 256 for label in labels)
    ):
        raise InputError(f"{path} does not hold one 32x32 colour image for each label.")
    return Labelled(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.array(labels, np.int64))


def _batches(folder: Path, pattern: str) -> list[Path]:
    found = ([path for path in sorted(folder.glob(pattern + suffix)) if path.is_file()] for suffix in (".bin", ""))
    return next(filter(None, found), [])


def detect(variant: Variant, folder: Path) -> bool:
    return bool(_batches(folder, variant.train))


def has_test(variant: Variant, folder: Path) -> bool:
    return bool(_batches(folder, variant.test))


def read(variant: Variant, folder: Path, *, scoring: bool = False) -> ImageSource:
    def split(pattern: str) -> Labelled | None:
        batches = [read_batch(path, variant) for path in _batches(folder, pattern)]
        if not batches:
            return None
        return Labelled(
            np.ascontiguousarray(np.concatenate([b.images for b in batches])),
            np.concatenate([b.labels for b in batches]),
        )

    test = split(variant.test)
    train = test if scoring and test else split(variant.train)
    if train is None:
        raise InputError(f"{folder} has no CIFAR training batch ({variant.train}).")
    classes = None
    if (folder / variant.names_file).is_file():
        classes = (folder / variant.names_file).read_text("utf-8-sig", "replace").split()
    elif (folder / variant.meta).is_file():
        classes = [_text(name) for name in _unpickle(folder / variant.meta, variant.names_key)[0]]
    if train is test:
        return ImageSource(train, None, classes)
    count = len(_batches(folder, variant.train))
    partial = [f"{folder} has {count} of CIFAR-10's 5 training batches"] if variant is CIFAR10 and count < 5 else []
    return ImageSource(train, test, classes, partial, eval_is_test=bool(test))
