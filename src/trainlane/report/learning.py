"""The report's part on the model: its curves, its confusion matrix and its weakest classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainlane.report import charts, words
from trainlane.report.charts import Chart
from trainlane.report.facts import Facts, Points, is_number
from trainlane.report.words import Table

_SHOWN_CLASSES = 24  # more cannot be read, and KFP keeps the matrix in its database
_MOST_CHARTS = 12


def curves(facts: Facts) -> list[Chart]:
    """A metric shares its chart with its evaluation. A user's own metrics get charts like any other."""
    names = dict.fromkeys(name.removeprefix("eval_") for name in facts.curves)
    first = [name for name in ("loss", "accuracy", "perplexity", "throughput") if name in names]
    found = []
    for name in dict.fromkeys([*first, *names]):
        series = {"training": facts.curves.get(name, []), "evaluation": facts.curves.get(f"eval_{name}", [])}
        if name == "memory_bytes" or (name not in first and max(map(len, series.values())) < 2):
            continue
        if (before := facts.scores.get(f"base_{name}")) is not None:
            series["evaluation"] = [(0, before), *series["evaluation"]]
        found.append(metric_chart(name, series, facts.unit))
    return list(filter(None, found))[:_MOST_CHARTS]


def metric_chart(name: str, series: dict[str, Points], unit: str) -> Chart | None:
    title = f"Throughput, {unit}/s" if name == "throughput" else words.label(name).capitalize()
    is_share = name.endswith("accuracy") and all(0 <= y <= 1 for points in series.values() for _, y in points)
    form = charts.percent if is_share else charts.short
    return charts.chart(title, series, form=form, from_zero=name in ("throughput", "learning_rate"))


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    matrix: list[list[int]]


def confusion(evaluation: dict[str, Any]) -> Confusion | None:
    """Of many classes, those with most mistakes are kept and the rest are merged."""
    if not evaluation.get("confusion_matrix"):
        return None
    matrix = np.array(evaluation["confusion_matrix"])
    if matrix.shape != (len(matrix), len(matrix)) or matrix.dtype.kind not in "iuf":  # a user's task may mean another
        return None
    named = [str(row["class"]) for row in _per_class(evaluation)]
    classes = named if len(named) == len(matrix) else list(map(str, range(len(matrix))))
    if len(classes) > _SHOWN_CLASSES:
        worst = np.sort(np.argsort(matrix.diagonal() - matrix.sum(axis=1), kind="stable")[: _SHOWN_CLASSES - 1])
        groups = np.full(len(classes), len(worst))
        groups[worst] = np.arange(len(worst))
        members = np.eye(_SHOWN_CLASSES, dtype=np.int64)[groups]
        classes, matrix = [*(classes[index] for index in worst), "(others)"], members.T @ matrix @ members
    return Confusion(classes, matrix.tolist())


def _rows(evaluation: dict[str, Any], name: str) -> list[dict[str, Any]]:
    rows = evaluation.get(name)
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _per_class(evaluation: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in _rows(evaluation, "per_class") if {"class", "samples", "accuracy"} <= row.keys()]


def sanity_warning(evaluation: dict[str, Any]) -> str:
    """Why a run that ended well has not given a useful model, if that is plain to see."""
    counts = [row["samples"] for row in _per_class(evaluation)]
    accuracy, perplexity, before = map(evaluation.get, ("accuracy", "perplexity", "base_perplexity"))
    if counts and is_number(accuracy) and round(accuracy * sum(counts)) <= max(counts):
        return (
            "The model is no better than always answering the commonest class. "
            "Raise train.epochs, lower train.learning_rate, or start from model.weights."
        )
    if is_number(perplexity) and is_number(before) and perplexity >= before:
        return "The model is no better than the base model. Lower train.learning_rate, or add data."
    return ""


def weakest_classes(evaluation: dict[str, Any]) -> Table:
    rows = sorted((row for row in _per_class(evaluation) if is_number(row["accuracy"])), key=lambda r: r["accuracy"])
    shown = [[str(row["class"]), f"{row['accuracy']:.1%}", f"{row['samples']:,}"] for row in rows[:10]]
    return Table(["Class", "Accuracy", "Samples"], shown, f"The weakest 10 of {len(rows):,}." if len(rows) > 10 else "")


def generations(evaluation: dict[str, Any]) -> list[dict[str, str]]:
    titles = {"prompt": "Prompt", "reference": "Reference", "base_output": "Base model", "output": "Trained model"}
    order = {name: place for place, name in enumerate(titles)}
    return [
        {titles.get(name, name): str(row[name]) for name in sorted(row, key=lambda name: order.get(name, 1))}
        for row in _rows(evaluation, "generations")
    ]
