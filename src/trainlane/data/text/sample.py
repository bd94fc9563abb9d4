"""The stored form of a text sample, and what the manifest says of them all.

A sample is one `.npy` member: int32 of shape (3, n), holding input ids, labels and position ids.
"""

import io
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue
from xxhash import xxh3_64_intdigest

from trainlane.data.shards.format import Manifest
from trainlane.data.shards.reader import Samples
from trainlane.data.splits import SampleIds

IGNORED = -100  # the label that transformers leaves out of the loss

Document = NDArray[np.int32]  # of shape (2, n): input ids and labels
ShapeName = Literal["text", "prompt-response", "chat", "tokens"]


class Counts(BaseModel):
    """What became of one split's rows."""

    rows: int = 0  # that were kept
    tokens: int = 0
    targets: int = 0
    cut: int = 0  # kept, without their end
    dropped: int = 0  # for want of a target


class TextDetails(BaseModel):
    """What holds for all samples of a dataset. It is kept in the manifest."""

    shape: ShapeName
    splits: dict[str, Counts]
    max_seq_length: int
    packed: bool
    fill: float  # training tokens over training samples times max_seq_length
    chat: bool  # whether rows went through a chat template
    is_mixed: bool = False  # whether some samples have another shape
    stop_ids: list[int] = Field(default_factory=list)  # what responses end with: not always the tokenizer's end token
    target_ids: list[int] = Field(default_factory=list)  # the added and special tokens that training has as targets
    special_tokens: str = "tokens"  # data.special_tokens, for prompts
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)


def targets(document: Document) -> int:
    return int(np.count_nonzero(document[1] != IGNORED))


def identify(document: Document) -> int:
    """A hash of its tokens through the last target. What follows that is never learnt."""
    end = np.flatnonzero(document[1] != IGNORED).max(initial=0) + 1
    return xxh3_64_intdigest(document[0, :end].astype("<i4").tobytes())


def ids(documents: Sequence[Document], *, packed: bool) -> list[int]:
    """Each document of a pack is a row. Otherwise a sample is one, also where it has the two sides of a pair."""
    return list(map(identify, documents)) if packed else [identify(np.hstack(documents))]


def encode(documents: Sequence[Document]) -> bytes:
    positions = np.concatenate([np.arange(document.shape[1]) for document in documents])
    file = io.BytesIO()
    np.save(file, np.vstack([np.hstack(documents), positions]).astype("<i4", order="C"))
    return file.getvalue()


def decode(content: memoryview) -> NDArray[np.int32]:
    """A view of the sample's bytes. `np.load` would spend most of its time parsing a header that we know."""
    header = 10 + int.from_bytes(content[8:10], "little")
    return np.frombuffer(content, "<i4", offset=header).reshape(3, -1)


def documents(content: memoryview) -> list[Document]:
    values = decode(content)
    return np.split(values[:2], np.flatnonzero(values[2] == 0)[1:], axis=1)


def ids_of(samples: Samples, manifest: Manifest) -> SampleIds:
    contents = map(samples.content, range(len(samples)))
    packed = manifest.details.get("packed", True)
    return np.array([number for content in contents for number in ids(documents(content), packed=packed)], np.uint64)
