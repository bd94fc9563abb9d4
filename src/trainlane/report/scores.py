"""The model's figures: each metric on each split, and how sure the main one and the gate's comparison are."""

from dataclasses import dataclass

from trainlane import console
from trainlane.evaluation import intervals
from trainlane.report import words
from trainlane.report.facts import Facts, is_number
from trainlane.workspace.records import Comparison, Verdict

_COUNTS = ("samples", "tokens", "trained_on")
_OTHER_MODELS = {"base_": "base model", "adapter_": "unmerged"}
_SIDES = {True: ("worse", "better"), False: ("better", "worse"), None: ("lower", "higher")}
_REACH = 42  # from the middle of a scale to its furthest mark, in percent of its width


@dataclass(frozen=True)
class Tile:
    label: str
    figure: str
    beside: list[str]


def tiles(facts: Facts) -> list[Tile]:
    """Each metric of the evaluation, with the test split's and those of other models."""
    scores, known = facts.scores, facts.valid_settings.metrics if facts.valid_settings else {}
    names = [name for name in dict.fromkeys([facts.main_score or "", *known, *scores]) if name in scores]
    others = {"test": facts.test_scores} | {
        whose: {name: scores[prefix + name] for name in names if prefix + name in scores}
        for prefix, whose in _OTHER_MODELS.items()
    }
    placed = {prefix + name for prefix in _OTHER_MODELS for name in names}
    return [
        Tile(
            words.label(name),
            words.score(name, scores[name]),
            [f"{whose} {words.score(name, values[name])}" for whose, values in others.items() if name in values],
        )
        for name in sorted(names, key=_COUNTS.__contains__)
        if name not in placed
    ]


def by_source(facts: Facts) -> words.Table | None:
    """For a mix."""
    parts = facts.evaluation.get("per_source")
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        return None
    names = [name for name in parts[0] if name != "source"]
    rows = [
        [
            words.shortened(part.get("source"), 80),
            *(words.score(n, part[n]) if is_number(part.get(n)) else "" for n in names),
        ]
        for part in parts
    ]
    return words.Table(["By source", *(words.capitalized(words.label(name)) for name in names)], rows)


def own_interval(facts: Facts) -> str:
    """Of the main score, in brackets."""
    if not facts.main_score or not facts.interval:
        return ""
    low, high = (words.score(facts.main_score, end) for end in facts.interval)
    return f" ({intervals.CONFIDENCE:.0%} interval {low} to {high})"


@dataclass(frozen=True)
class Scale:
    """An interval, drawn."""

    places: list[float]  # of its low end, the value and its high end, in percent of the width
    texts: list[str]  # for those three
    axis: tuple[str, str, str]  # at the left, in the middle and at the right
    caption: str = ""  # of a difference
    level: str = "neutral"


def _of_difference(facts: Facts, gate: Verdict, compared: Comparison, interval: intervals.Interval) -> Scale:
    marks = (interval[0], compared.value - compared.current_value, interval[1])
    reach, is_share = max(map(abs, marks)) or 1, words.is_share(gate.metric, compared.value, compared.current_value)
    texts = [f"{mark * 100:+.1f}" if is_share else f"{mark:+.3g}" for mark in marks]
    texts[1] += " points" if is_share else ""
    left, right = _SIDES[facts.higher_is_better]
    ours, theirs = (words.score(gate.metric, value) for value in (compared.value, compared.current_value))
    samples = console.count(compared.samples, "sample")
    if left_out := compared.trained_on + compared.of_new_classes:
        samples += f" ({left_out:,} left out)"
    caption = f"{ours} against {theirs} on the same {samples}, with a {compared.confidence * 100:g}% interval"
    level = {"better": "ok", "worse": "error"}.get(compared.finding, "neutral")
    places = [round(50 + _REACH * mark / reach, 1) for mark in marks]
    return Scale(places, texts, (left, f"same as {gate.compared_with}", right), caption, level)


def scale(facts: Facts) -> Scale | None:
    """Of the difference from the current model if the gate has one, and else of the main score if that is a share."""
    if facts.gate and (compared := facts.gate.comparison) and compared.interval:
        return _of_difference(facts, facts.gate, compared, compared.interval)
    if not (name := facts.main_score) or not facts.interval or not words.is_share(name, *facts.interval):
        return None
    places = [round(100 * mark, 1) for mark in (facts.interval[0], facts.scores[name], facts.interval[1])]
    return Scale(places, ["", words.score(name, facts.scores[name]), ""], ("0%", "50%", "100%"))
