"""The model's figures: each metric on each split, and how sure the main one and the gate's comparison are."""

from dataclasses import dataclass

from trainlane import console
from trainlane.evaluation import intervals
from trainlane.report import words
from trainlane.report.facts import Facts
from trainlane.report.words import Table
from trainlane.workspace.records import Comparison, Verdict

_COUNTS = ("samples", "tokens")
_REACH = 42  # from the middle of a scale to its furthest mark, in percent of its width


def table(facts: Facts) -> Table:
    names = dict.fromkeys(filter(None, [facts.main_score, *facts.scores, *facts.test_scores]))
    base = {name.removeprefix("base_"): value for name, value in facts.scores.items() if name.startswith("base_")}
    base = {name: value for name, value in base.items() if name in names}
    shown = [name for name in names if not name.startswith("base_") or name.removeprefix("base_") not in base]
    rows = [
        [words.label(name), *(words.score(name, c[name]) if name in c else "" for c in columns)]
        for columns in [(facts.scores, facts.test_scores, base)]
        for name in sorted(shown, key=_COUNTS.__contains__)
    ]
    return Table(["Metric", "Evaluation", "Test split", "Base model"], rows).trimmed()


def own_interval(facts: Facts) -> str:
    """Of the main score, in brackets."""
    if not facts.main_score or not facts.interval:
        return ""
    low, high = (words.score(facts.main_score, end) for end in facts.interval)
    return f" ({intervals.CONFIDENCE:.0%} interval {low} to {high})"


def _difference(gate: Verdict, compared: Comparison, value: float) -> str:
    is_share = words.is_share(gate.metric, compared.value, compared.current_value)
    return f"{value * 100:+.1f}" if is_share else f"{value:+.3g}"


def _unit(gate: Verdict, compared: Comparison) -> str:
    return " points" if words.is_share(gate.metric, compared.value, compared.current_value) else ""


def comparison(gate: Verdict, compared: Comparison) -> str:
    ours, theirs = (words.score(gate.metric, value) for value in (compared.value, compared.current_value))
    text = (
        f"On the same {console.count(compared.samples, 'sample')} it has {words.label(gate.metric)} {ours}, and "
        f"{gate.compared_with} has {theirs}: "
        f"{_difference(gate, compared, compared.value - compared.current_value)}{_unit(gate, compared)}"
    )
    if compared.interval:
        low, high = (_difference(gate, compared, end) for end in compared.interval)
        text += f" ({compared.confidence * 100:g}% interval {low} to {high})"
    reasons = {
        "that one of them was trained on": compared.trained_on,
        f"of classes that {gate.compared_with} does not know": compared.of_new_classes,
    }
    left_out = " and ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    return f"{text}. Left out: {left_out}." if left_out else f"{text}."


@dataclass(frozen=True)
class Scale:
    """An interval, drawn. Places are in percent of the width, and a difference has 0 in the middle."""

    low: float
    value: float
    high: float
    texts: tuple[str, str, str]
    sides: tuple[str, str, str] | None = None  # what lies left of 0, at 0 and right of it
    level: str = "neutral"


def scale(facts: Facts) -> Scale | None:
    gate = facts.result.gate if facts.result else None
    if gate and (compared := gate.comparison) and compared.interval:
        marks = (compared.interval[0], compared.value - compared.current_value, compared.interval[1])
        reach = max(map(abs, marks)) or 1
        low, value, high = (_difference(gate, compared, mark) for mark in marks)
        left, right = {True: ("worse", "better"), False: ("better", "worse"), None: ("lower", "higher")}[
            facts.higher_is_better
        ]
        a, b, c = (round(50 + _REACH * mark / reach, 1) for mark in marks)
        level = {"better": "ok", "worse": "error"}.get(compared.finding, "neutral")
        sides = (left, f"same as {gate.compared_with}", right)
        return Scale(a, b, c, (low, value + _unit(gate, compared), high), sides, level)
    if not (name := facts.main_score) or not facts.interval or not words.is_share(name, *facts.interval):
        return None
    marks = (facts.interval[0], facts.scores[name], facts.interval[1])
    a, b, c = (round(100 * mark, 1) for mark in marks)
    return Scale(a, b, c, ("", words.score(name, marks[1]), ""))
