"""Judges a model against the current one, on the evaluation samples that neither was trained on."""

import math

import numpy as np

from trainlane import console
from trainlane.data.shards.reader import SplitReader
from trainlane.evaluation import metrics, paired, predictions
from trainlane.evaluation.classes import told_apart
from trainlane.evaluation.predictions import Row
from trainlane.settings import Settings
from trainlane.settings.sections.gate import Gate
from trainlane.stages import gate as bounds
from trainlane.stages import kept
from trainlane.stages.current_model import CurrentModel, Incomparable
from trainlane.stages.lineage import Lineage, Trained
from trainlane.workspace import RunFolder
from trainlane.workspace.models import ModelFolder, Provenance
from trainlane.workspace.records import Comparison, Verdict

_REPORTED_CONFIDENCE = 0.95
_RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "no clear difference": "is not clearly different from",
    "too few samples": "cannot be judged against",
}


def by_current(run: RunFolder, new: Provenance, trained: Trained, models: ModelFolder) -> Verdict:
    """Judge a model that is within the bounds. One that cannot be compared is not let through."""
    gate, verdict = Settings.model_validate(new.settings).gate, new.verdict
    version = models.require_current() if gate.no_worse else models.current_version()
    if version is None or verdict.value is None:
        return verdict
    if not gate.no_worse:
        reason = f"{gate.metric} {verdict.value:.6g} was not compared with {version}, as gate.no_worse is false"
        return verdict if bounds.has_bounds(gate) else verdict.model_copy(update={"reason": reason})
    current, verdict = CurrentModel(run, new, models, version), verdict.model_copy(update={"compared_with": version})
    try:
        current.check()
        trained |= _trained(run, models, current)
        _Judge(run, new, current, trained, gate, verdict).decide()
    except Incomparable as obstacle:
        verdict.passed = False
        verdict.reason = (
            f"it cannot be compared with {version}, as {obstacle}. "
            "Set gate.no_worse=false to replace that all the same, or choose another gate.name"
        )
    return verdict


def _trained(run: RunFolder, models: ModelFolder, current: CurrentModel) -> Trained:
    """Nothing was kept for a version of an earlier release, so that is made up for while its dataset is there."""
    trained = Lineage(run.workspace).of_version(models, current.version)
    if not trained.unknown and not models.kept_folder(current.version).exists():
        kept.keep(models, current.version, current.made, trained, kept.run_of(run.workspace, current.made))
    return trained


def _has(row: Row, metric: str) -> bool:
    """A metric of answers leaves out the samples that have none."""
    return metric in row.get("scores", ())


class _Judge:
    """Fills in the verdict."""

    def __init__(
        self, run: RunFolder, new: Provenance, current: CurrentModel, trained: Trained, gate: Gate, verdict: Verdict
    ) -> None:
        self._run, self._new, self._current, self._trained = run, new, current, trained
        self._gate, self._verdict = gate, verdict
        self._classes = told_apart(new.classes)
        self._added = set(self._classes) - set(told_apart(current.made.classes))

    def decide(self) -> None:
        metric, ours = self._gate.metric, predictions.read(self._run.predictions)
        with_rows = metric in metrics.of(ours)
        if not with_rows:
            self._need_same_classes()
        figures, theirs = self._current.score(metric, with_rows=with_rows)
        if metric not in figures:
            raise Incomparable(f"that has no {metric}")
        is_paired = with_rows and metric in metrics.of(theirs) and len(ours) == len(theirs)
        remarks = self._by_samples(list(zip(ours, theirs, strict=True))) if is_paired else self._by_totals(figures)
        caveats = self._current.caveats
        if is_paired and self._trained.unknown:
            caveats.append(self._trained.caveat)
        if caveats:
            console.warn(*caveats)
        self._verdict.reason = ". ".join([*remarks[:1], *(t[0].upper() + t[1:] for t in (*remarks[1:], *caveats))])

    def _shortfall(self, difference: float) -> float:
        return -difference if self._gate.higher_is_better else difference

    def _by_values(self, value: float, theirs: float) -> str:
        is_worse = self._shortfall(value - theirs) > self._gate.tolerance
        self._verdict.passed, self._verdict.compared_value = not is_worse, theirs if math.isfinite(theirs) else None
        return self._sentence(value, "is worse than" if is_worse else "is no worse than", theirs)

    def _sentence(self, value: float, relation: str, theirs: float) -> str:
        return f"{self._gate.metric} {value:.6g} {relation} {self._current.version}'s {theirs:.6g}"

    def _need_same_classes(self) -> None:
        if self._added:
            raise Incomparable(f"their classes differ, and {self._gate.metric} has no value for each sample")

    def _by_totals(self, figures: dict[str, float]) -> list[str]:
        metric = self._gate.metric
        self._need_same_classes()
        return [
            self._by_values(self._new.evaluation[metric], figures[metric]),
            f"these are totals, as {metric} has no value for each sample: there is no interval, "
            "and no sample is left out for having been trained on",
        ]

    def _by_samples(self, pairs: list[paired.Pair]) -> list[str]:
        gate = self._gate
        pairs, of_new_classes, trained_on = self._fair(pairs)
        left_out = " and ".join(
            f"{console.count(number, 'sample')} {why}"
            for number, why in (
                (trained_on, "that one of the models was trained on"),
                (of_new_classes, f"of classes that {self._current.version} does not know"),
            )
            if number
        )
        if not pairs:
            raise Incomparable(
                f"too few samples are left: none, after leaving out {left_out or 'those it cannot score'}"
            )
        found = paired.compare(
            pairs,
            gate.metric,
            higher_is_better=bool(gate.higher_is_better),
            confidence=gate.confidence or _REPORTED_CONFIDENCE,
        )
        found.trained_on, found.of_new_classes = trained_on, of_new_classes
        predictions.write(self._run.current_predictions, (theirs for _, theirs in pairs))
        self._mention_relabelled([ours for ours, _ in pairs])
        sentence = self._by_values(found.value, found.current_value)
        if not math.isfinite(found.current_value):
            return [sentence]
        self._verdict.comparison = found
        if gate.confidence:
            self._verdict.passed = found.interval is not None and min(self._shortfalls(found)) <= gate.tolerance
            sentence = self._sentence(found.value, _RELATIONS[found.finding], found.current_value)
        if found.interval is None and self._verdict.passed:
            console.warn(f"the comparison with {self._current.version} rests on too few samples to mean much")
        remarks = [f"{sentence} on {console.count(found.samples, 'sample')}", self._finding(found)]
        return [*remarks, f"left out: {left_out}"] if left_out else remarks

    def _fair(self, pairs: list[paired.Pair]) -> tuple[list[paired.Pair], int, int]:
        """The pairs to compare, and how many are left out for their class and for having been trained on."""
        metric, new = self._gate.metric, self._new
        if self._added and "label" not in pairs[0][0]:  # a user's task does not name them
            numbers = SplitReader(self._run.workspace.root / new.dataset, "eval").labels()
            labels = [self._classes[number] for number in numbers.tolist()]
        else:
            labels = [ours.get("label", "") for ours, _ in pairs]
        of_added = {ours["id"] for (ours, _), label in zip(pairs, labels, strict=True) if label in self._added}
        if any(_has(ours, metric) for ours, _ in pairs):
            pairs = [pair for pair in pairs if all(_has(row, metric) for row in pair)]
        known = [pair for pair in paired.distinct(pairs) if pair[0]["id"] not in of_added]
        was_trained = np.isin(np.array([int(ours["id"], 16) for ours, _ in known], np.uint64), self._trained.ids)
        fair = [pair for pair, is_out in zip(known, was_trained, strict=True) if not is_out]
        return fair, len(of_added), len(known) - len(fair)

    def _mention_relabelled(self, rows: list[Row]) -> None:
        """Labels that are wrong throughout favour the model that has learnt them, and no comparison can tell."""
        earlier = {(row["id"], row["label"]) for row in self._current.stored_rows if "label" in row}
        ids = {sample for sample, _ in earlier}
        if changed := sum(row["id"] in ids and (row["id"], row["label"]) not in earlier for row in rows):
            self._current.caveats.append(
                f"the label of {console.count(changed, 'compared sample')} has changed since {self._current.version}"
            )

    def _shortfalls(self, found: Comparison) -> list[float]:
        return [self._shortfall(end) for end in found.interval or ()]

    def _finding(self, found: Comparison) -> str:
        gate, passed, sure = self._gate, self._verdict.passed, f"{100 * found.confidence:g}%"
        if found.interval is None:
            each = ", in some class" if gate.metric == "min_class_recall" else ""
            # A larger share alone would add only samples that the current model was trained on.
            fix = "set data.eval_source, or hold out enough and publish once with gate.no_worse=false"
            return f"these are too few samples to tell at {sure} confidence{each}: {fix}"
        least, most = sorted(self._shortfalls(found))
        if found.finding == "better":
            return f"it is better by {-most:.3g} to {-least:.3g}, at {sure} confidence"
        if found.finding == "worse":
            allowed = f", and gate.tolerance allows {gate.tolerance:g}" if passed else ""
            return f"it is worse by {least:.3g} to {most:.3g}, at {sure} confidence{allowed}"
        hidden = f"it may be up to {abs(most):.3g} worse, or {abs(least):.3g} better"
        advice = "" if passed else ". With gate.confidence=0.95 it would pass"
        return f"there is no clear difference at {sure} confidence: {hidden}{advice}"
