"""Single samples: the model's worst, and those on which it differs most from another model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trainlane import console
from trainlane.evaluation.paired import Pair, distinct
from trainlane.evaluation.predictions import Row
from trainlane.report import words
from trainlane.report.facts import Facts, is_number, records
from trainlane.report.samples import EvaluationSamples
from trainlane.report.words import Table

_PICTURES, _ANSWERS = 16, 4  # each side of the comparison shows half as many
_CLASSES = 6
_TITLES = {
    "prompt": "Prompt",
    "text": "Text",
    "reference": "Reference",
    "chosen": "Chosen",
    "rejected": "Rejected",
    "output": "Answer",
    "base_output": "Base model",
}


@dataclass(frozen=True)
class Shown:
    title: str
    lines: list[tuple[str, str]]  # each with its level
    source: str = ""
    picture: str = ""
    texts: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Gallery:
    title: str
    note: str
    samples: list[Shown]
    classes: Table | None = None


def _texts(row: Row, titles: dict[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((title, words.shortened(row[name], 700) or "(empty)") for name, title in titles.items() if name in row)


def generations(facts: Facts) -> list[Shown]:
    """The few answers that every evaluation of a language model has, unless the predictions have them all."""
    if facts.predictions and "output" in facts.predictions[0]:
        return []
    rows = records(facts.evaluation, "generations")[:_PICTURES]
    return [Shown("", [], texts=_texts(row, _TITLES | {name: _TITLES.get(name, name) for name in row})) for row in rows]


class Mistakes:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._rows, self._samples = facts, facts.predictions, EvaluationSamples(facts)
        self._version = facts.gate.compared_with if facts.gate and facts.current_predictions else "the base model"
        self._has_labels = bool(self._rows) and "label" in self._rows[0]
        self._most = _PICTURES if self._has_labels or (facts.manifest and facts.manifest.classes) else _ANSWERS
        # Samples are ranked by the main score where they have it and its direction is known, else by their loss.
        name, is_higher = facts.main_score or "", facts.higher_is_better
        has_score = is_higher is not None and any(name in row.get("scores", {}) for row in self._rows)
        self._name, self._sign = (name, 1 if is_higher else -1) if has_score else ("loss", -1)

    def _value(self, row: Row, name: str) -> float | None:
        """None where the sample has no such score, and NaN where that is not a number."""
        scores, count = row.get("scores", {}), row.get("count", 1)
        if not count or (name not in scores and name not in row):
            return None
        value = scores.get(name, row.get(name))
        return value / count if is_number(value) and is_number(count) else math.nan

    def _merit(self, row: Row) -> float | None:
        if self._has_labels:
            return float(row.get("label") == row.get("prediction"))
        value = self._value(row, self._name)
        return None if value is None else -math.inf if math.isnan(value) else self._sign * value

    def _doubt(self, row: Row) -> float:
        """Decides among samples of the same merit."""
        value = self._value(row, "confidence" if self._has_labels else "loss") or 0
        return math.inf if math.isnan(value) else value

    def _outcome(self, row: Row) -> str:
        if self._has_labels:
            sure = f" {row['confidence']:.0%}" if is_number(row.get("confidence")) else ""
            return words.shortened(row.get("prediction"), 40) + sure
        value = self._value(row, self._name) or 0
        if value in (0, 1) and words.is_share(self._name):
            return "right" if value else "wrong"
        return f"{words.label(self._name)} {words.number(value)}"

    def _shown(self, row: Row, other: Row | None = None) -> Shown:
        lines, titles = [("error", f"{'said ' if self._has_labels else ''}{self._outcome(row)}")], _TITLES
        texts = row if "prompt" in row else self._samples.texts(row["index"])
        if other is not None:
            level = "ok" if self._gain((row, other)) > 0 else "error"
            lines = [(level, f"now {self._outcome(row)}"), ("plain", f"was {self._outcome(other)}")]
            titles = _TITLES | {"base_output": f"Answer of {self._version}"}
            texts = {name: text for name, text in texts.items() if name != "base_output"}
            texts |= {"base_output": other["output"]} if "output" in other else {}
        if row.get("cut") and row.get("scores"):
            lines.append(("warning", "cut off at the token limit"))
        title = words.shortened(row["label"], 40) if self._has_labels else f"Sample {row['index']:,}"
        source = words.shortened(row.get("source", ""), 200)
        return Shown(title, lines, source, self._samples.picture(row["index"]), _texts(texts, titles))

    def worst(self) -> Gallery | None:
        ranked = [(merit, row) for row in self._rows if (merit := self._merit(row)) is not None]
        total, title = len(ranked), "Worst samples"
        note = f"Those with the {'lowest' if self._sign > 0 else 'highest'} {words.label(self._name)}, of {total:,}."
        if self._has_labels or (self._sign > 0 and {merit for merit, _ in ranked} <= {0, 1}):
            ranked, title = [(merit, row) for merit, row in ranked if not merit], "Worst mistakes"
            first = "Those of which the model was surest" if self._has_labels else "Those with the highest loss"
            note = f"{len(ranked):,} of {console.count(total, 'answer')} were wrong. {first} come first."
            note += " The label is in bold." if self._has_labels else ""
        ranked.sort(key=lambda item: (item[0], -self._doubt(item[1])))
        return Gallery(title, note, [self._shown(row) for _, row in ranked[: self._most]]) if ranked else None

    def _gain(self, pair: Pair) -> float:
        ours, theirs = map(self._merit, pair)
        return 0 if ours is None or theirs is None or ours == theirs else ours - theirs

    def changes(self) -> list[Gallery]:
        """What got worse and what got better than with the current model, or else with the base model."""
        own = {(row["id"], row.get("label")): row for row in self._rows}  # one picture may have two labels
        others = self._facts.current_predictions
        pairs = distinct([(own[key], row) for row in others if (key := (row["id"], row.get("label"))) in own])
        if not others and self._name != "loss":
            scored = (row for row in self._rows if isinstance(row.get("base_scores"), dict))
            pairs = [(row, {"output": row.get("base_output", ""), "scores": row["base_scores"]}) for row in scored]
        return [self._side(pairs, "Worse", -1), self._side(pairs, "Better", 1)] if pairs else []

    def _side(self, pairs: Sequence[Pair], word: str, sign: int) -> Gallery:
        moved = [pair for pair in pairs if sign * self._gain(pair) > 0]
        moved.sort(key=lambda pair: (-abs(self._gain(pair)), -self._doubt(pair[0])))
        note = f"{len(moved):,} of {console.count(len(pairs), 'compared sample')}"
        note += "" if self._has_labels else f", by {words.label(self._name)}"
        shown = [self._shown(*pair) for pair in moved[: self._most // 2]]
        by_class = self._by_class(pairs, sign) if self._has_labels else None
        return Gallery(f"{word} than {self._version}", f"{note}.", shown, by_class)

    def _by_class(self, pairs: Sequence[Pair], sign: int) -> Table:
        seen = Counter(row["label"] for row, _ in pairs)
        now, before = (Counter(p[i]["label"] for p in pairs if self._merit(p[i])) for i in (0, 1))
        change = {name: (now[name] - before[name]) / samples for name, samples in seen.items()}
        names = sorted((name for name in seen if sign * change[name] > 0), key=lambda name: -abs(change[name]))
        rows = [
            [
                words.shortened(name, 40),
                *(f"{right[name]:,} of {seen[name]:,}" for right in (before, now)),
                f"{change[name] * 100:+.1f} points",
            ]
            for name in names[:_CLASSES]
        ]
        note = "" if names else f"No class's recall {'rose' if sign > 0 else 'fell'}."
        if len(names) > _CLASSES:
            note = f"And {console.count(len(names) - _CLASSES, 'more class', 'more classes')}."
        return Table(["Class", f"Right by {self._version}", "By this model", "Recall"], rows, note)
