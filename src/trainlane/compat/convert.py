"""`python -m trainlane.compat.convert --root_dir BATCHES --output_dir OUT`: CIFAR-10 as folders of PNG files."""

from pathlib import Path

from PIL import Image

from trainlane import console
from trainlane.client.display import shown_on_stderr
from trainlane.compat import job
from trainlane.compat.flags import Parser
from trainlane.data.images import cifar
from trainlane.data.images.source import Labelled
from trainlane.errors import InputError
from trainlane.workspace.files import staged

_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def _write(split: Labelled, classes: list[str], target: Path) -> None:
    progress = console.Progress(f"writing {target.name}", len(split.labels))
    with staged(target, lambda name: True) as folder:  # it was found to hold only our own output
        for label in set(split.labels.tolist()):
            (folder / classes[label]).mkdir(exist_ok=True)
        for number, (pixels, label) in enumerate(zip(split.images, split.labels, strict=True)):
            Image.fromarray(pixels).save(folder / classes[label] / f"{number:05}.png", compress_level=1)  # type: ignore[arg-type]
            progress.update(number + 1, "images")


def _check_replaceable(target: Path) -> None:
    """Only our own earlier output is replaced."""
    files = [target] if target.is_file() else (path for path in target.rglob("*") if not path.is_dir())
    if other := next((path for path in files if not path.match("[0-9]" * 5 + ".png")), None):
        raise InputError(f"{target} already holds other files, such as {other}. Remove them, or change --output_dir.")


def convert(root: Path, output: Path) -> None:
    folder = root / "cifar-10-batches-py" if (root / "cifar-10-batches-py").is_dir() else root
    if not folder.is_dir():
        raise InputError(f"--root_dir: {root} is not a folder. Name cifar-10-batches-py, unpacked.")
    if any(path.is_file() for path in (output, *output.parents)):
        raise InputError(f"--output_dir: {output} is a file, or lies under one. Name a folder.")
    source = cifar.read(cifar.CIFAR10, folder)
    splits = {name: split for name, split in (("train", source.train), ("test", source.eval)) if split}
    classes = source.classes or _NAMES
    if odd := [name for name in classes if "/" in name or name.startswith(".") or not name.isprintable() or not name]:
        raise InputError(f"{folder} names a class {odd[0]!r}, which cannot be a folder's name.")
    if (highest := max(int(split.labels.max()) for split in splits.values())) >= len(classes):
        raise InputError(f"{folder} has labels up to {highest}, but only {len(classes)} classes are named.")
    for name in splits:
        _check_replaceable(output / name)
    console.warn(*source.warnings)
    if "test" not in splits:
        console.warn(f"{folder} has no test_batch")
    for name, split in splits.items():
        _write(split, classes, output / name)


def main() -> int:
    parser = Parser(prog="python -m trainlane.compat.convert", description="Writes CIFAR-10 as class folders.")
    parser.add_argument("--root_dir", type=Path, required=True, help="cifar-10-batches-py, or the folder above it")
    parser.add_argument("--output_dir", type=Path, required=True, help="gets train/CLASS/*.png and test/CLASS/*.png")
    arguments = parser.parse_args()
    with shown_on_stderr():
        convert(arguments.root_dir, arguments.output_dir)
    return 0


if __name__ == "__main__":
    job.command(main)
