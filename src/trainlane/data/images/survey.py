"""What sharding finds out about the images: their shapes, those that are unreadable, and those in both splits."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from trainlane import console
from trainlane.data.images import codec, depth
from trainlane.data.images.depth import PixelRange
from trainlane.data.images.source import Unreadable
from trainlane.data.shards.format import Split
from trainlane.errors import InputError
from trainlane.escaping import printable

_LISTED = 1000  # in the manifest, which every rank reads
_SHOWN = 20


class ImageDetails(BaseModel):
    """What holds for a dataset's training and evaluation images. It is kept in the manifest."""

    shape: codec.Shape | None  # where all have the same
    raw: bool  # false too if the test split has other shapes or forms, so that every image is decoded
    longest_side: int
    channels: int
    pixel_range: PixelRange | None = None  # of images that have more than 8 bits; None is all of 16
    max_side: int | None = None  # to which larger images were shrunk, in every split
    original_side: int = 0  # the longest side of those before
    skipped: int = 0
    skipped_files: list[str] = Field(default_factory=list)
    in_both_splits: int = 0  # evaluation images that are also training images
    in_both_splits_files: list[tuple[str, str]] = Field(default_factory=list)

    @property
    def is_small(self) -> bool:
        """As they came, so that shrinking does not change how photos are cropped."""
        return max(self.longest_side, self.original_side) <= codec.SMALL


@dataclass(frozen=True)
class Written:
    classes: list[str]
    splits: dict[str, Split]
    details: ImageDetails
    notes: list[str]
    warnings: list[str]
    origins: dict[str, list[str]]  # of each held-out split's samples


@dataclass(frozen=True)
class Shrunk:
    """Totals of the images that `data.max_side` made smaller."""

    images: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    original_side: int = 0

    def __add__(self, other: "Shrunk") -> "Shrunk":
        return Shrunk(
            self.images + other.images,
            self.bytes_before + other.bytes_before,
            self.bytes_after + other.bytes_after,
            max(self.original_side, other.original_side),
        )

    def note(self, total: int, max_side: int) -> str:
        if not self.images:
            return f"no image is larger than data.max_side={max_side}, so none was shrunk"
        return (
            f"shrank {self.images:,} of {console.count(total, 'image')} to {max_side} px, "
            f"from {console.size(self.bytes_before)} to {console.size(self.bytes_after)}"
        )


@dataclass
class Survey:
    """Of a run of images."""

    shapes: set[codec.Shape] = field(default_factory=set)
    raw: bool = True
    digests: "array[int]" = field(default_factory=lambda: array("Q"))  # each one's id; 0 for an unreadable one
    unreadable: list[str] = field(default_factory=list)
    pixel_range: PixelRange | None = None
    levels: list[depth.Levels] = field(default_factory=list)
    max_side: int | None = None
    shrunk: Shrunk = Shrunk()

    def examine(self, read: Callable[[], bytes], name: object, *, in_place: bool = False) -> codec.Encoded | None:
        try:
            content = read()
            image = codec.encode(content, name, in_place=in_place, pixel_range=self.pixel_range, max_side=self.max_side)
        except Unreadable as error:
            self.digests.append(0)
            self.unreadable.append(str(error))
            return None
        return self.add(image, len(content))

    def add(self, image: codec.Encoded, source_bytes: int) -> codec.Encoded:
        if image.original_side:
            self.shrunk += Shrunk(1, source_bytes, len(image.content), image.original_side)
        self.shapes.add(image.shape)
        self.raw &= image.is_raw
        if image.levels:
            self.levels.append(image.levels)
        self.digests.append(image.id)
        return image

    def extend(self, other: "Survey") -> None:
        self.shapes |= other.shapes
        self.raw &= other.raw
        self.digests += other.digests
        self.unreadable += other.unreadable
        self.levels += other.levels
        self.shrunk += other.shrunk


def allowed(tolerance: float, total: int) -> int:
    """How many images may be skipped."""
    return int(round(tolerance * total, 6) if tolerance < 1 else tolerance)


def check_unreadable(unreadable: list[str], tolerance: float, total: int) -> None:
    if len(unreadable) > allowed(tolerance, total):
        more = [f"... and {len(unreadable) - _SHOWN:,} more"] if len(unreadable) > _SHOWN else []
        raise InputError(
            f"{len(unreadable):,} of {console.count(total, 'image')} cannot be read. Fix or remove them, or "
            f"set data.max_unreadable={len(unreadable)} to skip them.",
            *(f"  {line}" for line in [*sorted(unreadable)[:_SHOWN], *more]),
        )


def twins(train: NDArray[np.uint64], evaluation: NDArray[np.uint64]) -> list[tuple[int, int]]:
    """From both splits' digests, each evaluation image that is a training image too, with that one."""
    known = np.sort(train)
    found = np.flatnonzero((known[np.searchsorted(known, evaluation) % len(known)] == evaluation) & (evaluation != 0))
    if not len(found):
        return []
    by_digest = np.argsort(train, kind="stable")
    return list(zip(found.tolist(), by_digest[np.searchsorted(known, evaluation[found])].tolist(), strict=True))


def conclude(survey: Survey, shared: Iterable[tuple[str, str]]) -> tuple[ImageDetails, list[str], list[str]]:
    """The details, notes and warnings. `shared` names the evaluation images that have a twin, each with it."""
    pairs = sorted((printable(one), printable(other)) for one, other in shared)
    skipped = sorted(survey.unreadable)
    details = ImageDetails(
        shape=next(iter(survey.shapes)) if len(survey.shapes) == 1 else None,
        raw=survey.raw,
        longest_side=max(max(shape[:2]) for shape in survey.shapes),
        channels=max(shape[2] for shape in survey.shapes),
        pixel_range=survey.pixel_range,
        max_side=survey.max_side,
        original_side=survey.shrunk.original_side,
        skipped=len(skipped),
        skipped_files=skipped[:_LISTED],
        in_both_splits=len(pairs),
        in_both_splits_files=pairs[:_LISTED],
    )
    notes, warnings = depth.review(survey.levels, survey.pixel_range)
    if skipped:
        example = f"for one, {skipped[0]}" if len(skipped) > 1 else skipped[0]
        warnings.append(f"skipped {console.count(len(skipped), 'unreadable image')}: {example}")
    if pairs:
        warnings.append(
            f"the training split also holds {console.count(len(pairs), 'evaluation image')}, which flatters the "
            f"accuracy: for one, {pairs[0][0]} is the same as {pairs[0][1]}"
        )
    return details, notes, warnings


def of_test(survey: Survey, shared: list[tuple[str, str]]) -> list[str]:
    """Warnings about the test split."""
    warnings = []
    if skipped := survey.unreadable:
        warnings.append(f"skipped {console.count(len(skipped), 'unreadable test image')}: for one, {min(skipped)}")
    if shared:
        warnings.append(
            f"the training split also holds {console.count(len(shared), 'test image')}, which flatters the test "
            f"score: for one, {' is the same as '.join(min(shared))}"
        )
    return warnings
