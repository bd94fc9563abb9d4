"""The report's part on training: its curves, and whether the model has learnt anything."""

from typing import Any

from trainlane.report import charts, classes, words
from trainlane.report.charts import Chart
from trainlane.report.facts import Facts, Points, is_number
from trainlane.settings.sections.evaluation import METRICS

_MOST_CHARTS = 12


def curves(facts: Facts) -> list[Chart]:
    """A metric shares its chart with its evaluation. A user's own metrics get charts like any other."""
    names = dict.fromkeys(name.removeprefix("eval_") for name in facts.curves)
    first = [name for name in ("loss", "accuracy", "perplexity", "throughput") if name in names]
    exported = facts.exported_step
    found = []
    for name in dict.fromkeys([*first[:2], *(name for name in facts.scores if name in names), *first, *names]):
        series = {"training": facts.curves.get(name, []), "evaluation": facts.curves.get(f"eval_{name}", [])}
        if name == "memory_bytes" or (name not in first and max(map(len, series.values())) < 2):
            continue
        if (before := facts.scores.get(f"base_{name}")) is not None:
            series["evaluation"] = [(0, before), *series["evaluation"]]
        found.append(metric_chart(name, series, facts.unit, exported if series["evaluation"] else None))
    return list(filter(None, found))[:_MOST_CHARTS]


def metric_chart(name: str, series: dict[str, Points], unit: str, exported: int | None = None) -> Chart | None:
    title = f"Throughput, {unit}/s" if name == "throughput" else words.capitalized(words.label(name))
    is_share = words.is_share(name, *(y for points in series.values() for _, y in points))
    form = charts.percent if is_share else charts.short
    return charts.chart(title, series, form=form, from_zero=name in ("throughput", "learning_rate"), mark=exported)


def sanity_warning(evaluation: dict[str, Any]) -> str:
    """Why a run that ended well has not given a useful model, if that is plain to see."""
    counts = [recall.samples for recall in classes.recalls(evaluation)]
    accuracy, perplexity, before = map(evaluation.get, ("accuracy", "perplexity", "base_perplexity"))
    if len(counts) > 1 and is_number(accuracy) and round(accuracy * sum(counts)) <= max(counts):
        return (
            "The model is no better than always answering the commonest class. "
            "Raise train.epochs, lower train.learning_rate, or start from model.weights."
        )
    if is_number(perplexity) and is_number(before) and perplexity >= before:
        return "The model is no better than the base model. Lower train.learning_rate, or add data."
    if is_number(preferred := evaluation.get("reward_accuracy")) and preferred <= 0.5:
        return "The model prefers the chosen answers no more often than chance would. Add pairs, or train for longer."
    answers = {name: (evaluation.get(name), evaluation.get(f"base_{name}")) for name in METRICS}
    gains = {name: (new, old) for name, (new, old) in answers.items() if is_number(new) and is_number(old)}
    if gains and all(new <= old and new < 1 for new, old in gains.values()):
        return (
            f"The model's answers are no better than the base model's by {' and '.join(gains)}. "
            "Train for longer or, if many answers are cut off, raise eval.max_new_tokens."
        )
    return ""
