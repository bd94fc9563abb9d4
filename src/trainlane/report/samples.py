"""Evaluation samples as a reader can judge them, from the run's dataset. That may be gone, and so may the tokenizer."""

import base64
import contextlib
import functools
import io
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image

from trainlane.data.images import codec, jpeg
from trainlane.data.images.source import Unreadable
from trainlane.data.images.survey import ImageDetails
from trainlane.data.shards.reader import SplitReader
from trainlane.data.text import sample
from trainlane.errors import TrainlaneError
from trainlane.report.facts import Facts

_SIDE = 144
_LOSSLESS_SIDE = 64


class EvaluationSamples:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._details = facts, facts.manifest.details if facts.manifest else {}

    @functools.cached_property
    def _reader(self) -> SplitReader | None:
        folder, manifest, result = self._facts.dataset, self._facts.manifest, self._facts.result
        if not (folder and manifest and result and result.dataset and "eval" in manifest.splits):
            return None
        # Other content under the same key would show the wrong samples. And a reader marks a dataset as damaged if
        # a shard is missing, though a tar that is read in place may only be missing on this machine.
        is_whole = all(shard.file(folder).is_file() for shard in manifest.splits["eval"].shards)
        return SplitReader(folder, "eval") if is_whole and manifest.digest == result.dataset.digest else None

    def _content(self, index: int) -> memoryview | None:
        with contextlib.suppress(TrainlaneError, OSError):
            if self._reader and 0 <= index < self._reader.split.samples:
                return self._reader.read(np.array([index])).content(0)
        return None

    def picture(self, index: int) -> str:
        """A thumbnail as a data URL. It is marked as safe, so that redaction finds no secret in it by chance."""
        if "channels" not in self._details or (content := self._content(index)) is None:
            return ""
        details, pixels = ImageDetails.model_validate(self._details), None
        if head := codec.plain_header(content):
            shrink = next(n for n in (8, 4, 2, 1) if n == 1 or max(head.upright) >= n * _SIDE)
            pixels = jpeg.decode(content, head, details.channels, shrink=shrink)
        try:
            if pixels is None:
                pixels = codec.decode(content, "A sample", details.channels, pixel_range=details.pixel_range)
        except Unreadable:
            return ""
        image, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
        image.thumbnail((_SIDE, _SIDE))
        kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
        image.save(file, kind, quality=70, optimize=True)
        return Markup("data:image/{};base64,{}").format(kind, base64.b64encode(file.getvalue()).decode())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer  # transformers would take seconds, and import torch

        with contextlib.suppress(Exception):  # the library raises nothing narrower
            return Tokenizer.from_file(str(self._facts.model / "tokenizer.json"))

    def texts(self, index: int) -> dict[str, str]:
        """The prompt and the reference, or running text. A preference pair has its two answers."""
        if "max_seq_length" not in self._details or not self._tokenizer or (content := self._content(index)) is None:
            return {}
        (ids, labels), *others = sample.documents(content)
        first = int(np.argmax(labels != sample.IGNORED))
        parts = {"prompt": ids[:first], "reference": ids[first:]} if first > 1 else {"text": ids}
        for rejected in others:
            parts = {"prompt": ids[:first], "chosen": ids[first:], "rejected": rejected[0, first:]}
        return {name: self._tokenizer.decode(part.tolist()).strip() for name, part in parts.items()}
