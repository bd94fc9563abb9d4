"""Fills the templates. Whatever came from data, settings or logs is escaped, and the page may load nothing."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from trainlane import __version__, console
from trainlane.redaction import redact
from trainlane.report import (
    charts,
    classes,
    comparison,
    history,
    learning,
    machines,
    mistakes,
    scores,
    utilisation,
    verdict,
    words,
)
from trainlane.report.facts import Facts
from trainlane.workspace.observations import merged, useful_share


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(frame=charts, version=__version__)
    templates.filters.update(shortened=words.shortened)
    return templates


def _render(template: str, **values: object) -> str:
    return words.printable(_templates().get_template(template).render(values))


def _subtitle(facts: Facts) -> list[str]:
    settings, script = facts.settings, facts.settings.get("train.script")
    nodes, processes = settings.get("cluster.nodes", 1), settings.get("cluster.procs_per_node") or 1
    accelerator = {"nvidia": "NVIDIA GPU", "amd": "AMD GPU"}.get(settings.get("cluster.accelerator", ""))
    each = console.count(processes, accelerator) if accelerator else console.count(processes, "process", "processes")
    parts = [
        facts.run.is_evaluation and facts.run.workspace.portable(facts.model),
        " ".join(map(str, script)) if isinstance(script, list) and script else script or settings.get("model.name"),
        facts.sources,
        f"{console.count(nodes, 'node')} x {each}",
        facts.attempts and words.moment(facts.attempts[0].started),
    ]
    return [str(part) for part in parts if part]


def _tiles(facts: Facts) -> dict[str, str]:
    rate, share = facts.throughput, useful_share(facts.trainings)
    used = utilisation.of(facts.splits)
    tiles = {
        f"{facts.unit}/s": words.number(rate) if rate else "",
        "model FLOPs utilisation": f"{used.share:.1%}" if used and used.share else "",
        "for each rank": utilisation.rate_text(used.achieved) if used else "",
        "steps": f"{facts.steps:,}" if facts.steps else "",
        "exported step": f"{facts.exported_step:,}" if facts.exported_step else "",
        "training time": words.duration(facts.training_seconds) if facts.training_seconds else "",
        "of it on kept steps": f"{share:.0%}" if share else "",
    }
    return {label: figure for label, figure in tiles.items() if figure}


def _conditions(facts: Facts) -> list[tuple[str, str]]:
    """Each with its level."""
    conditions = facts.gate.conditions if facts.gate else []
    return [("ok", f"met: {c.text}") if c.passed else ("error", f"not met: {c.text}") for c in conditions]


def of_run(facts: Facts) -> str:
    chosen, defaults = history.settings(facts)
    (result, *statements), found = verdict.statements(facts), mistakes.Mistakes(facts)
    has_warning = facts.status == "succeeded" and result.level != "ok"
    return _render(
        "run.html",
        title=facts.run.name,
        status="succeeded, but needs a look" if has_warning else facts.status,
        subtitle=_subtitle(facts),
        result=result,
        is_judged=facts.status != "failed" and bool(facts.scores),
        scale=scores.scale(facts),
        conditions=_conditions(facts),
        scores=scores.tiles(facts),
        by_source=scores.by_source(facts),
        weakest=classes.weakest(facts.evaluation, facts.predictions),
        are_predictions_damaged=bool(facts.scores) and facts.run.predictions.exists() and not facts.predictions,
        worst=found.worst(),
        changes=found.changes(),
        generations=mistakes.generations(facts),
        confusion=classes.confusion(facts.evaluation),
        statements=statements,
        tiles=_tiles(facts),
        evidence=history.evidence(facts),
        curves=learning.curves(facts),
        bars=machines.bars(facts),
        ranks=len(facts.splits),
        outside_steps=machines.outside_steps(facts),
        hardware=machines.hardware(facts),
        hardware_curves=machines.curves(facts),
        attempts=history.attempts(facts),
        data_notes=history.data_notes(facts),
        findings=merged(facts.findings),
        provenance=history.provenance(facts),
        chosen=chosen,
        defaults=defaults,
    )


def of_comparison(runs: Sequence[Facts]) -> str:
    results, settings = comparison.tables(runs)
    title = " against ".join(results.header[1:]) if len(runs) == 2 else console.count(len(runs), "run")
    return _render("comparison.html", title=title, results=results, settings=settings, curves=comparison.curves(runs))
