"""Prepares rows of text in this process, and reads the shards back."""

import io
import itertools
import shutil
import tarfile

import numpy as np

from tests.support.tiny_models import write_rows
from trainlane.data.sources import Source
from trainlane.data.text import prepare
from trainlane.settings import load

IGNORED = -100
PROMPT = "{% if add_generation_prompt %}<|in|>assistant\n"


def chatml(body):
    """A template in which `body` writes the message `m`."""
    return "{% for m in messages %}<|in|>{{ m.role }}\n" + body + "<|out|>{% endfor %}" + PROMPT + "{% endif %}"


CHATML = chatml("{{ m.content }}")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def byte_tokenizer(folder, special=(), added=(), template=None, *, start=False):
    """Bytes, but for the merges that make a prompt's end and an answer's start into one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("Ċ", "Ċ"), ("Ġ", "A"), ("<", "/")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(list(added))
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return tokenizer


def prepared(folder, model, rows=None, **data):
    """The manifest and the training documents of these rows, or of what lies in `folder/source`."""
    source, into = folder / "source", folder / "shards"
    if rows:
        write_rows(source / "train.jsonl", rows)
        write_rows(source / "test.jsonl", rows[:1])
    shutil.rmtree(into, ignore_errors=True)
    into.mkdir(parents=True)
    settings = load("lora", [], {f"data.{key}": value for key, value in ({"max_seq_length": 8192} | data).items()})
    manifest = prepare.write(Source(source, ""), settings, model, into)
    documents = []
    for shard in sorted(into.glob("train-*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                sample = np.load(io.BytesIO(tar.extractfile(member).read()))
                documents += np.split(sample[:2], np.flatnonzero(sample[2] == 0)[1:], axis=1)
    return manifest, documents


def turns(document):
    """For each trained part, the ids before it and its own."""
    start = 0
    for trained, run in itertools.groupby(document[1].tolist(), lambda label: label != IGNORED):
        end = start + len(list(run))
        if trained:
            yield document[0, :start].tolist(), document[1, start:end].tolist()
        start = end


def marked(tokenizer, document):
    runs = itertools.groupby(document.T.tolist(), lambda pair: pair[1] != IGNORED)
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


def shown(folder, messages, template, row=None, **data):
    """The sequences of one conversation, sorted, with their [trained parts]."""
    tokenizer = byte_tokenizer(folder, ["<|in|>", "<|out|>"], template=template)
    _, documents = prepared(folder, folder, [{"messages": messages, **(row or {})}], **data)
    return sorted(marked(tokenizer, document) for document in documents)
