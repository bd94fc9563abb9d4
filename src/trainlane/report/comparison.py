"""Runs side by side."""

from collections.abc import Sequence

from trainlane import console
from trainlane.report import classes, learning, utilisation, verdict, words
from trainlane.report.charts import Chart
from trainlane.report.facts import Facts
from trainlane.report.words import Table
from trainlane.workspace.observations import useful_share

_CURVES = ("loss", "eval_loss", "eval_accuracy", "eval_macro_f1", "eval_perplexity", "throughput", "learning_rate")


def _names(runs: Sequence[Facts]) -> list[str]:
    """Runs of different workspaces may share a name."""
    names = [facts.run.name for facts in runs]
    return [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _quality(facts: Facts) -> dict[str, str]:
    splits = {"": facts.scores, "test ": facts.test_scores}
    found = {
        split + words.label(name): words.score(name, value)
        for split, scores in splits.items()
        for name, value in scores.items()
    }
    weakest = classes.recalls(facts.evaluation)
    return found | {"weakest class": str(weakest[0]) if weakest else "", "gate": verdict.finding(facts)}


def _figures(facts: Facts, first: Facts) -> dict[str, str]:
    headlines = {statement.topic: statement.headline for statement in verdict.of_machines(facts)}
    rate, share, bandwidth = facts.throughput, useful_share(facts.trainings), facts.probe.bus_bandwidth
    throughput = f"{words.number(rate)} {facts.unit}/s" if rate else ""
    if rate and facts is not first and first.throughput and facts.unit == first.unit:
        throughput += f" ({rate / first.throughput:.2f}x)"
    used = utilisation.of(facts.splits)
    return {
        "throughput": throughput,
        "MFU": f"{used.share:.1%}" if used and used.share else "",
        "speed": headlines.get("Speed", ""),
        "transport": headlines.get("Transport", ""),
        "all-reduce": f"{console.size(bandwidth)}/s" if bandwidth else "",
        "ranks": str(facts.trainings[-1].world_size) if facts.trainings else "",
        "steps": f"{facts.steps:,}",
        "exported step": f"{facts.exported_step:,}" if facts.exported_step not in (None, facts.steps) else "",
        "training time": words.duration(facts.training_seconds) if facts.training_seconds else "",
        "useful time": f"{share:.0%}" if share else "",
        "attempts": str(len(facts.trainings)),
        "data digest": facts.data_digest,
    }


def _rows(columns: Sequence[dict[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    return [row for row in rows if any(row[1:])]


def tables(runs: Sequence[Facts]) -> tuple[Table, Table]:
    """The results, and the settings and versions that differ."""
    results = [["status", *(facts.status for facts in runs)], *_rows(list(map(_quality, runs)))]
    results += _rows([_figures(facts, runs[0]) for facts in runs])
    digests = {facts.data_digest for facts in runs if facts.scores}
    note = "The runs had different data, so their scores may not be comparable." if len(digests) > 1 else ""
    inputs = [
        {key: words.setting_text(value) for key, value in facts.settings.items()}
        | {f"{name} version": text for survey in facts.surveys[:1] for name, text in survey.versions.items()}
        for facts in runs
    ]
    differing = [row for row in _rows(inputs) if len(set(row[1:])) > 1]
    same = "" if differing else "The settings are the same."
    return Table(["Run", *_names(runs)], results, note), Table(["Setting", *_names(runs)], differing, same)


def curves(runs: Sequence[Facts]) -> list[Chart]:
    unit = " or ".join(dict.fromkeys(facts.unit for facts in runs))
    found = [
        learning.metric_chart(name, {n: f.curves.get(name, []) for n, f in zip(_names(runs), runs, strict=True)}, unit)
        for name in _CURVES
    ]
    return list(filter(None, found))
