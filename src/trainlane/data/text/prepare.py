"""From text in any format and shape to shuffled, packed shards of token ids."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainlane.data.parallel import chunks
from trainlane.data.shards.format import Manifest
from trainlane.data.shards.writer import Members, Packed, pack, write_split
from trainlane.data.sources import Source
from trainlane.data.text import files, sample, summary
from trainlane.data.text.corpus import Corpus
from trainlane.data.text.documents import Documents
from trainlane.data.text.encode import Encoder
from trainlane.data.text.packing import packed
from trainlane.data.text.sample import Document, TextDetails
from trainlane.data.text.shuffle import shuffled
from trainlane.data.text.tokenizer import load_tokenizer, stop_ids, stop_tokens, tokenizer_digest
from trainlane.settings import Settings
from trainlane.workspace.files import key_of

_CHUNK_TOKENS = 1 << 18
REVISION = 2  # raise it when the same input starts to give other shards


def dataset_key(source: Source, settings: Settings, model: Path, revision: int = REVISION) -> str:
    # A single file's digest leaves out its name, which decides how it is read.
    extension = files.extension(source.path) if source.path.is_file() else ""
    options = settings.dataset_options() | ({"stop_ids": stop_ids(model)} if revision > 1 else {})
    return key_of(settings.kind, revision, source.digest, extension, tokenizer_digest(model), options)


def _records(samples: Iterable[list[Document]], length: int) -> Iterator[Packed]:
    first = 0
    for chunk in chunks(samples, min(_CHUNK_TOKENS // length + 1, 1024)):
        members = Members(["npy"] * len(chunk), [sample.encode(documents) for documents in chunk])
        yield pack(first, [members], [sum(map(sample.targets, documents)) for documents in chunk])
        first += len(chunk)


def write(source: Source, settings: Settings, model: Path, into: Path) -> Manifest:
    data, length = settings.data, settings.data.max_seq_length
    corpus = Corpus(source.path, data)
    tokenizer = load_tokenizer(
        model, data.chat_template, trusted=settings.model.trust_remote_code, new_tokens=settings.model.new_tokens
    )
    encoder = Encoder(tokenizer, corpus.shape.name, data, stop_tokens(model, tokenizer))
    documents = Documents(corpus, encoder, length, max(tokenizer.get_vocab().values()) + 1)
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
        chat=encoder.chat is not None,
        stop_ids=sorted(documents.stop_ids),
        target_ids=[token for token in sorted(tokenizer.added_tokens_decoder) if documents.is_target[token]],
        special_tokens=data.special_tokens,
        chat_template_kwargs=data.chat_template_kwargs,
    )
    assert documents.first is not None  # a split without targets has been refused
    return Manifest(
        task=settings.kind,
        format=corpus.format,
        splits=splits,
        details=details.model_dump(mode="json"),
        notes=summary.notes(documents, details, summary.preview(tokenizer, documents.first)),
        warnings=summary.warnings(documents, details),
    )
