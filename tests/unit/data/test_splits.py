"""Which side a sample falls on."""

import csv
import json
import random

import numpy as np
import pytest

from trainlane.data import splits
from trainlane.data.text.corpus import Corpus
from trainlane.errors import InputError
from trainlane.settings.sections.data import Data


def some_ids(rng, count):
    return rng.integers(1, 2**64, count, np.uint64)


@pytest.mark.parametrize("seed", range(20))
def test_growth_reordering_copies_and_new_labels_move_no_sample(seed):
    rng = np.random.default_rng(seed)
    ids, sides = some_ids(rng, 600), {}
    for _ in range(5):
        held = splits.held_out(ids, rng.integers(0, 3, len(ids)), 0.2, seed)
        assert all(sides.setdefault(one, side) == side for one, side in zip(ids.tolist(), held.tolist(), strict=True))
        ids = rng.permutation(np.concatenate([ids, some_ids(rng, 60), rng.choice(ids, 30)]))
    assert np.mean(list(sides.values())) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("fraction", [1e-9, 0.1, 0.9, 1 - 1e-9])
def test_every_class_is_trained_on_and_each_with_two_samples_is_evaluated(fraction):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 6, 200)
    labels, ids = np.repeat(np.arange(200), sizes), some_ids(rng, sizes.sum())
    held = splits.held_out(np.tile(ids, 2), np.tile(labels, 2), fraction, 0).reshape(2, -1)
    assert (held[0] == held[1]).all()
    assert set(labels[~held[0]]) == set(range(200)) and set(labels[held[0]]) == set(np.flatnonzero(sizes > 1))


def test_a_sample_without_content_is_never_held_out_and_is_chosen_last():
    ids, labels = np.array([0, 5, 0, 6], np.uint64), np.zeros(4, int)
    assert splits.held_out(ids, labels, 0.99, 0)[[0, 2]].tolist() == [False, False]
    assert set(splits.subset(ids, labels, 2, 0)) == {1, 3}


def test_only_a_new_sample_displaces_one_from_a_subset():
    rng = np.random.default_rng(0)
    old, new = some_ids(rng, 500), some_ids(rng, 50)
    grown = rng.permutation(np.concatenate([old, new]))
    before, after = (set(ids[splits.subset(ids, np.zeros(len(ids), int), 100, 3)]) for ids in (old, grown))
    assert len(after) == 100 and after - before <= set(new) and len(after & before) > 80


def sides_of(path, **options):
    corpus = Corpus(path, Data(**options))
    return [{tuple(turn["content"] for turn in row.messages) for row in corpus.examples(s)} for s in ("train", "eval")]


def write_pairs(path, pairs):
    """In the form that the file's name says, with an id that depends on the order."""
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("answer", "id", "question"), *((a, n, q) for n, (q, a) in enumerate(pairs))])
        return path
    rows = [{"id": n, "prompt": q, "response": a} for n, (q, a) in enumerate(pairs)]
    if path.stem == "chat":
        rows = [{"messages": [{"role": "user", "content": q}, {"content": a, "role": "assistant"}]} for q, a in pairs]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_keeps_its_side_as_text_grows_in_any_order_and_format(tmp_path, seed):
    rng, sides = random.Random(seed), {}
    pairs = [(f"question {n}", f"answer {n}") for n in range(150)]
    for name in ("a.jsonl", "b.csv", "chat.jsonl", "c.jsonl"):
        found = sides_of(write_pairs(tmp_path / name, pairs), seed=seed)
        assert set.union(*found) == set(pairs)
        assert all(sides.setdefault(prompt, side) == side for side in (0, 1) for prompt, _ in found[side])
        pairs += [(f"{name} {n}", "new") for n in range(20)] + [(q, name) for q, _ in rng.sample(pairs, 20)]
        pairs = rng.sample(pairs * 2, 2 * len(pairs))
    assert 0.04 < np.mean(list(sides.values())) < 0.17


def test_a_row_keeps_its_side_however_its_accents_and_line_ends_are_stored(tmp_path):
    def held(start):
        pairs = [(f"{start}{n}", str(n)) for n in range(100)]
        return {answer for _, answer in sides_of(write_pairs(tmp_path / "a.jsonl", pairs))[1]}

    assert held("caf\u00e9 au\n") == held("cafe\u0301\u00a0au\r\n") != held("tea")


def test_limits_choose_the_same_rows_in_any_order(tmp_path):
    pairs, limits = [(f"question {n}", "answer") for n in range(200)], {"max_samples": 30, "max_eval_samples": 5}
    found = sides_of(write_pairs(tmp_path / "a.jsonl", pairs), **limits)
    assert (
        list(map(len, found)) == [30, 5] and sides_of(write_pairs(tmp_path / "b.csv", pairs[::-1]), **limits) == found
    )


@pytest.mark.parametrize("prompts", [1, 3])
def test_standing_prompts_are_in_both_splits(tmp_path, prompts):
    pairs = [(f"Tell joke {n % prompts}", f"joke {n}") for n in range(300)]
    train, held = sides_of(write_pairs(tmp_path / "a.jsonl", pairs))
    assert 15 < len(held) < 45 and {q for q, _ in held} == {q for q, _ in train}


def test_a_tiny_corpus_lends_a_row_that_is_not_empty(tmp_path):
    pairs = [("a", ""), ("b", "1"), ("c", ""), ("d", "2")]
    train, held = sides_of(write_pairs(tmp_path / "a.jsonl", pairs), eval_fraction=1e-9)
    assert len(held) == 1 and (train | held) - {()} == {("b", "1"), ("d", "2")} and () not in held
    with pytest.raises(InputError, match="a single row"):
        sides_of(write_pairs(tmp_path / "a.jsonl", pairs[:3]))
