"""From text in any format and shape to shuffled, packed shards of token ids."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainlane import console, host
from trainlane.data.parallel import chunks, ordered_map
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.writer import Members, Packed, pack, write_split
from trainlane.data.sources import Source
from trainlane.data.text import files, sample, summary
from trainlane.data.text.corpus import Corpus
from trainlane.data.text.encode import Encoder
from trainlane.data.text.packing import packed
from trainlane.data.text.sample import IGNORED, Counts, Document, TextDetails
from trainlane.data.text.shapes import Example
from trainlane.data.text.shuffle import shuffled
from trainlane.data.text.tokenizer import load_tokenizer, tokenizer_digest
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.workspace.files import key_of

_BATCH_CHARACTERS = 1 << 17  # for each core
_BATCH_CORES = 16  # the tokenizer takes some 200 bytes for each character
_CHUNK_TOKENS = 1 << 18
_NAMED_DROPS = 3
_REVISION = 1  # raise it when the same input starts to give other shards


def dataset_key(source: Source, settings: Settings, model: Path) -> str:
    # A single file's digest leaves out its name, which decides how it is read.
    extension = files.extension(source.path) if source.path.is_file() else ""
    options = settings.dataset_options()
    return key_of(settings.kind, _REVISION, source.digest, extension, tokenizer_digest(model), options)


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Where they end has no bearing on the shards."""
    batch: list[Example] = []
    size, limit = 0, _BATCH_CHARACTERS * min(host.cpu_count(), _BATCH_CORES)
    for example in examples:
        batch.append(example)
        size += 100 + example.size()
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Documents:
    """Tokenises a corpus into documents that fit a sample, and keeps count."""

    def __init__(self, corpus: Corpus, encoder: Encoder, length: int) -> None:
        self._corpus, self._encoder, self._length = corpus, encoder, length
        self._progress = console.Progress("tokenising", sum(corpus.sizes.values()))
        self._done = 0
        self.counts = {split: Counts() for split in corpus.sizes}
        self.stop_ids: set[int] = set()
        self.first: dict[str, Document] = {}

    def of(self, split: str) -> Iterator[Document]:
        # Batched again, since a template may add much to each row.
        batches = _batches(self._encoder.rendered(_batches(self._corpus.examples(split))))
        # The tokenizer has threads of its own. One of ours lets the next batch be read meanwhile.
        for batch, documents in ordered_map(lambda batch: (batch, self._encoder(batch)), batches, 1):
            for example, document in zip(batch, documents, strict=True):
                yield from self._fit(example, document, split)
            self._done += len(batch)
            self._progress.update(self._done, "rows")
        if not self.counts[split].targets:
            raise InputError(
                f"No {summary.SPLIT_NAMES[split]} row has a token to learn from: each of the "
                f"{self._corpus.sizes[split]:,} is empty, has no response, or has none within data.max_seq_length "
                f"({self._length} tokens). Check the fields ({', '.join(self._corpus.shape.fields)}), or raise it."
            )

    def _fit(self, example: Example, document: Document, split: str) -> Iterator[Document]:
        counts, size = self.counts[split], document.shape[1]
        whole = bool(example.messages) or example.labelled  # its second part would lack the prompt
        # Parts of running text overlap by a token, as a part's first is no target.
        starts = [0] if whole else range(0, size - 1, self._length - 1)
        targets_before = counts.targets
        for start in starts:
            part = document[:, start : start + self._length].copy()
            part[1, :1] = IGNORED
            if targets := sample.targets(part):
                counts.tokens += part.shape[1]
                counts.targets += targets
                self.first.setdefault(split, part)
                yield part
        if counts.targets == targets_before:
            counts.dropped += 1
            if counts.dropped <= _NAMED_DROPS:
                console.note(f"dropping {example.where}, which has nothing to learn from")
            return
        counts.rows += 1
        counts.cut += whole and size > self._length
        if example.tokens is None:
            self.stop_ids.add(int(document[0, -1]))


def _records(samples: Iterable[list[Document]], length: int) -> Iterator[Packed]:
    first = 0
    for chunk in chunks(samples, min(_CHUNK_TOKENS // length + 1, 1024)):
        members = Members(["npy"] * len(chunk), [sample.encode(documents) for documents in chunk])
        yield pack(first, [members], [sum(map(sample.targets, documents)) for documents in chunk])
        first += len(chunk)


def write(source: Source, settings: Settings, model: Path, into: Path) -> Manifest:
    data, length = settings.data, settings.data.max_seq_length
    corpus = Corpus(source.path, data)
    tokenizer = load_tokenizer(model, data.chat_template, trusted=settings.model.trust_remote_code, new_tokens=settings.model.new_tokens)
    encoder = Encoder(tokenizer, corpus.shape.name)
    documents = _Documents(corpus, encoder, length)
    train = shuffled(documents.of("train"), data.seed, into)
    samples = {
        "train": packed(train, length, data.seed) if data.packing else ([document] for document in train),
        "eval": ([document] for document in documents.of("eval")),
    }
    splits = {name: write_split(into, name, _records(made, length), data.shard_size) for name, made in samples.items()}
    details = TextDetails(
        shape=corpus.shape.name,
        splits=documents.counts,
        max_seq_length=length,
        packed=data.packing,
        fill=documents.counts["train"].tokens / (splits["train"].samples * length),
        chat=encoder.chat,
        stop_ids=sorted(documents.stop_ids),
    )
    return Manifest(
        task=settings.kind,
        format=corpus.format,
        splits=splits,
        details=details.model_dump(mode="json"),
        notes=summary.notes(corpus, details, summary.preview(tokenizer, documents.first["train"])),
        warnings=summary.warnings(corpus, details),
    )
