"""From text in any format and shape to shuffled, packed shards of token ids."""

import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from trainlane.data.parallel import chunks
from trainlane.data.shards import identity
from trainlane.data.shards.format import Manifest, Split
from trainlane.data.shards.writer import Members, Packed, pack, remove_split, write_split
from trainlane.data.sources import Source
from trainlane.data.text import files, sample, summary
from trainlane.data.text.corpus import Corpus
from trainlane.data.text.documents import Documents
from trainlane.data.text.encode import Encoder
from trainlane.data.text.sample import Document, TextDetails
from trainlane.data.text.tokenizer import load_tokenizer, stop_ids, stop_tokens, tokenizer_digest
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.data import Data
from trainlane.workspace.files import key_of

_CHUNK_TOKENS = 1 << 18
REVISION = 3  # raise it when the same input starts to give other shards


def content_of(source: Source) -> tuple[str, str]:
    """A single file's digest leaves out its name, which decides how it is read."""
    return source.digest, files.extension(source.path) if source.path.is_file() else ""


def dataset_key(source: Source, settings: Settings, model: Path, revision: int = REVISION) -> str:
    options = settings.dataset_options() | ({"stop_ids": stop_ids(model)} if revision > 1 else {})
    return key_of(settings.kind, revision, *content_of(source), tokenizer_digest(model), options)


def _write_split(name: str, samples: Iterable[list[Document]], data: Data, into: Path) -> Split:
    ids = array.array("Q")

    def records() -> Iterator[Packed]:
        first = 0
        for chunk in chunks(samples, min(_CHUNK_TOKENS // data.max_seq_length + 1, 1024)):
            ids.extend(number for documents in chunk for number in sample.ids(documents, packed=data.packing))
            members = Members(["npy"] * len(chunk), [sample.encode(documents) for documents in chunk])
            yield pack(first, [members], [sum(map(sample.targets, documents)) for documents in chunk])
            first += len(chunk)

    split = write_split(into, name, records(), data.shard_size)
    identity.save_ids(into, name, np.array(ids, np.uint64))
    return split


def _samples(documents: Documents, split: str, data: Data, into: Path) -> Iterator[list[Document]]:
    try:
        yield from documents.samples(split, data, into)
    except InputError as error:
        if split != "test":
            raise
        documents.corpus.leave_out_test(error)


def write(
    source: Source,
    settings: Settings,
    model: Path,
    into: Path,
    eval_source: Source | None = None,
    *,
    evaluation_only: bool = False,
    kind: type[Documents] = Documents,
) -> Manifest:
    data, length = settings.data, settings.data.max_seq_length
    fixed = eval_source.path if eval_source else None
    corpus = Corpus(source.path, data, fixed, evaluation_only=evaluation_only, kinds=kind.shapes)
    tokenizer = load_tokenizer(
        model, data.chat_template, trusted=settings.model.trust_remote_code, new_tokens=settings.model.new_tokens
    )
    encoder = Encoder(tokenizer, corpus.shape.name, data, stop_tokens(model, tokenizer))
    documents = kind(corpus, encoder, length, max(tokenizer.get_vocab().values()) + 1)
    splits = {}
    for name in list(corpus.sizes):
        split = _write_split(name, _samples(documents, name, data, into), data, into)
        if name not in corpus.sizes:  # it was left out on the way
            remove_split(into, name)
            continue
        splits[name] = split
        if name != "train":
            origin = eval_source if eval_source and name == "eval" else source
            identity.save_names(into, name, documents.origins[name], origin.folder)
    details = TextDetails(
        shape=corpus.shape.name,
        splits={name: documents.counts[name] for name in splits},
        max_seq_length=length,
        packed=data.packing and not evaluation_only,
        fill=0 if evaluation_only else documents.counts["train"].tokens / (splits["train"].samples * length),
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
        warnings=[line.replace(f"{source.folder}/", "SOURCE/") for line in summary.warnings(documents, details)],
    )
