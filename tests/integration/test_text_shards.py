"""From rows of text to packed shards."""

import itertools
import json
import random
import re
import tracemalloc

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny_models
from tests.support.tiny_models import CHAT_TEMPLATE, END, write_rows
from trainlane import host
from trainlane.data.sources import fetch
from trainlane.data.text import shuffle
from trainlane.data.text.packing import packed
from trainlane.data.text.sample import IGNORED
from trainlane.data.text.tokenizer import load_tokenizer
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.stages.pointers import Downloads
from trainlane.stages.shard import make_dataset

CHAT = [
    {"role": "system", "content": "Be quick"},
    {"role": "user", "content": "fox?"},
    {"role": "assistant", "content": "brown"},
    {"role": "user", "content": "dog?"},
    {"role": "assistant", "content": "lazy"},
]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Folders that hold all that sharding needs of a model."""
    folders = {}
    for name, options in {
        "plain": {},
        "start": {"start_token": True},
        "chat": {"chat_template": CHAT_TEMPLATE},
    }.items():
        folders[name] = tmp_path_factory.mktemp(name)
        tiny_models.make_tokenizer(folders[name], **options)
        (folders[name] / "config.json").write_text('{"model_type": "llama"}')
    return folders


@pytest.fixture
def shard(space, tmp_path, tokenizers):
    def shard(rows, *overrides, tokenizer="plain", evaluation=None):
        write_rows(tmp_path / "rows/train.jsonl", rows)
        write_rows(tmp_path / "rows/test.jsonl", evaluation or rows[:1])
        source = fetch(str(tmp_path / "rows"), space)
        downloads = Downloads(data=str(source.path), data_digest=source.digest, base_model=str(tokenizers[tokenizer]))
        return make_dataset(load("lora", overrides), space, downloads)

    return shard


def documents(dataset):
    """The training documents' ids and labels, as stock webdataset decodes them."""
    shards = sorted(map(str, dataset.path.glob("train-*.tar")))
    for sample in webdataset.WebDataset(shards, shardshuffle=False).decode():
        yield from np.split(sample["npy"][:2], np.flatnonzero(sample["npy"][2] == 0)[1:], axis=1)


def marked(tokenizer, document):
    runs = itertools.groupby(document.T.tolist(), lambda pair: pair[1] != IGNORED)
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


@pytest.mark.parametrize(
    ("row", "tokenizer", "expected"),
    [
        ({"prompt": "fox?", "response": "brown"}, "plain", f"fox?\n[brown{END}]"),
        ({"prompt": "fox?", "response": f"brown{END}"}, "start", f"<|start|>fox?\n[brown{END}]"),
        ({"prompt": "fox?\n", "response": "\nbrown"}, "plain", f"fox?\n\n[\nbrown{END}]"),
        ({"text": "The lazy dog"}, "start", f"<|start|>[The lazy dog{END}]"),
        ({"prompt": "fox?", "response": "brown"}, "chat", f"<user>\nfox?{END}\n<assistant>\n[brown{END}]"),
        (
            {"messages": CHAT},
            "chat",
            f"<system>\nBe quick{END}\n<user>\nfox?{END}\n<assistant>\n[brown{END}]\n"
            f"<user>\ndog?{END}\n<assistant>\n[lazy{END}]",
        ),
        ({"input_ids": [1, 1, 0], "labels": [-100, -100, 0]}, "plain", f"<|start|><|start|>[{END}]"),
        ({"input_ids": [1, 1, 0], "completion_mask": [0, 0, 1]}, "plain", f"<|start|><|start|>[{END}]"),
        ({"messages": json.dumps(CHAT[1:3])}, "chat", f"<user>\nfox?{END}\n<assistant>\n[brown{END}]"),
        (
            {"prompt": CHAT[1:4], "completion": CHAT[4:]},
            "chat",
            f"<user>\nfox?{END}\n<assistant>\nbrown{END}\n<user>\ndog?{END}\n<assistant>\n[lazy{END}]",
        ),
    ],
)
def test_responses_and_their_end_token_are_trained_on(shard, tokenizers, row, tokenizer, expected):
    dataset = shard([row], tokenizer=tokenizer)
    (document,) = documents(dataset)
    assert marked(load_tokenizer(tokenizers[tokenizer]), document) == expected
    shown = expected.replace("[", "[[").replace("]", "]]").replace("\n", "\\n")
    assert dataset.manifest.notes[-1].endswith(shown)


def test_a_given_template_outranks_the_models(shard, tokenizers):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ':' }}{% endfor %}"
    (document,) = documents(shard([{"messages": CHAT[1:3]}], f"data.chat_template={template}", tokenizer="chat"))
    assert marked(load_tokenizer(tokenizers["chat"]), document) == f"fox?:[brown{END}]"


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"messages": CHAT}, "data.seed=0", "has no chat template"),
        ({"messages": CHAT}, "data.chat_template={% for m in messages %}{{ m.content }}{% endfor %}", "no end token"),
        ({"messages": CHAT}, "data.chat_template={{ raise_exception('no system') }}", r"line 1: .* fails \(no system"),
        ({"messages": CHAT}, "data.chat_template={{ messages|length }}{{ eos_token }}", "leaves out its text"),
        ({"messages": CHAT}, "data.chat_template={{ eos_token }}", "changes or leaves out its text"),
        ({"text": "a"}, "data.chat_template={{ messages }}", "does not apply"),
        ({"prompt": "x" * 50, "response": "a"}, "data.max_seq_length=16", "No training row has a token to learn"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "data.seed=0", "No training row has a token to learn"),
        ({"input_ids": [5, 9999]}, "data.seed=0", "line 1 has the token id 9999"),
    ],
)
def test_what_cannot_be_learnt_is_refused(shard, space, row, override, message):
    with pytest.raises(InputError, match=message):
        shard([row], override)
    assert not list(space.datasets.glob("[!.]*"))


def test_long_text_is_split_and_each_token_is_a_target_once(shard, tokenizers):
    text = " ".join(map(str, range(100)))
    dataset = shard([{"text": text}], "data.max_seq_length=16", evaluation=[{"text": "other"}])
    parts, ids = list(documents(dataset)), load_tokenizer(tokenizers["plain"]).encode(text + END)
    assert max(part.shape[1] for part in parts) == 16 and not dataset.manifest.warnings
    assert sorted(label for part in parts for label in part[1, 1:].tolist()) == sorted(ids[1:])


def test_what_is_left_out_is_reported(shard, capsys):
    pairs = [("a", "b"), ("a", "x" * 40), ("x" * 40, "b"), ("a", "")]
    rows = [{"question": question, "answer": answer, "source": "c"} for question, answer in pairs]
    manifest = shard(rows, "data.max_seq_length=16", evaluation=[rows[0] | {"answer": "c"}]).manifest
    assert [warning.split(";")[0].split(":")[0] for warning in manifest.warnings] == [
        "1 of 4 training rows cut at 16 tokens",
        "2 of 4 training rows dropped",
    ]
    assert "fields not used: source" in manifest.notes
    assert re.findall(r"dropping .*, line (\d)", capsys.readouterr().out) == ["3", "4"]


def test_piles_too_large_for_memory_are_dealt_again_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_PILE_BYTES", 100)
    given = [np.full((2, 1), number, np.int32) for number in range(600)]
    order = [int(document[0, 0]) for document in shuffle.shuffled(given, 0, tmp_path)]
    assert sorted(order) == list(range(600)) and abs(np.corrcoef(order, range(600))[0, 1]) < 0.15


def test_packs_are_full_and_hold_each_row_once(shard, tokenizers):
    chance = random.Random(0)
    rows = [{"prompt": str(n), "response": "x" * min(int(chance.lognormvariate(4, 0.5)), 240)} for n in range(400)]
    dataset, tokenizer = shard(rows, "data.max_seq_length=256"), load_tokenizer(tokenizers["plain"])
    found = list(documents(dataset))
    numbers = [int(tokenizer.decode(document[0]).partition("\n")[0]) for document in found]
    assert sorted(numbers) == list(range(400)) != numbers
    fill = sum(document.shape[1] for document in found) / (256 * dataset.manifest.splits["train"].samples)
    assert fill == dataset.manifest.details["fill"] >= 0.95


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_loses_nothing_and_overfills_nothing(lengths):
    samples = list(packed((np.full((2, length), number) for number, length in enumerate(lengths)), 20, seed=0))
    assert sorted(document[0, 0] for sample in samples for document in sample) == list(range(len(lengths)))
    assert all(sum(document.shape[1] for document in sample) <= 20 for sample in samples)


def test_shards_are_keyed_by_data_tokenizer_and_length(shard, monkeypatch):
    rows = [{"text": f"Row {number}"} for number in range(50)]
    first = shard(rows)
    assert shard(rows, "train.epochs=9", "lora.rank=2").reused
    others = shard(rows[1:]), shard(rows, tokenizer="start"), shard(rows, "data.max_seq_length=64")
    assert len({dataset.path for dataset in (first, *others)}) == 4
    monkeypatch.setattr("trainlane.data.text.documents._BATCH_CHARACTERS", 100)  # as on a machine with other cores
    assert shard(rows, "data.max_samples=99").manifest.digest == first.manifest.digest


def test_ten_times_the_text_needs_little_more_memory(shard, monkeypatch):
    monkeypatch.setattr("trainlane.data.text.documents._BATCH_CHARACTERS", 50_000 // host.cpu_count())
    shard([{"text": "imports"}])
    peaks = []
    for count in (400, 4000):
        rows = [{"text": "z" * 500}] * count
        tracemalloc.start()
        shard(rows, "data.max_seq_length=64")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
