"""Fills the templates. Whatever came from data, settings or logs is escaped, and the page may load nothing."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from trainlane import __version__, console
from trainlane.redaction import redact
from trainlane.report import charts, comparison, history, learning, machines, verdict, words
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
    return templates


def _render(template: str, **values: object) -> str:
    return words.printable(_templates().get_template(template).render(values))


def _subtitle(facts: Facts) -> list[str]:
    settings = facts.settings
    nodes, processes = settings.get("cluster.nodes", 1), settings.get("cluster.procs_per_node") or 1
    accelerator = {"nvidia": "NVIDIA GPU", "amd": "AMD GPU"}.get(settings.get("cluster.accelerator", ""))
    each = console.count(processes, accelerator) if accelerator else console.count(processes, "process", "processes")
    parts = [
        settings.get("train.script") or settings.get("model.name"),
        settings.get("data.source"),
        f"{console.count(nodes, 'node')} x {each}",
        facts.attempts and words.moment(facts.attempts[0].started),
    ]
    return [str(part) for part in parts if part]


def _tiles(facts: Facts) -> dict[str, str]:
    name, rate, share = verdict.main_score(facts), facts.throughput, useful_share(facts.trainings)
    shown = [key for key in dict.fromkeys([name, f"base_{name}", "loss"]) if key and key in facts.scores]
    tiles = {words.label(key): words.score(key, facts.scores[key]) for key in shown} | {
        f"{facts.unit}/s": words.number(rate) if rate else "",
        "steps": f"{facts.steps:,}" if facts.steps else "",
        "training time": words.duration(facts.training_seconds) if facts.training_seconds else "",
        "of it on kept steps": f"{share:.0%}" if share else "",
    }
    return {label: figure for label, figure in tiles.items() if figure}


def of_run(facts: Facts) -> str:
    chosen, defaults = history.settings(facts)
    return _render(
        "run.html",
        title=facts.run.name,
        status=facts.status,
        subtitle=_subtitle(facts),
        statements=verdict.statements(facts),
        tiles=_tiles(facts),
        evidence=history.evidence(facts),
        curves=learning.curves(facts),
        bars=machines.bars(facts),
        ranks=len(facts.splits),
        outside_steps=machines.outside_steps(facts),
        hardware=machines.hardware(facts),
        hardware_curves=machines.curves(facts),
        attempts=history.attempts(facts),
        scores={words.label(name): words.score(name, value) for name, value in facts.scores.items()},
        confusion=learning.confusion(facts.evaluation),
        weakest=learning.weakest_classes(facts.evaluation),
        generations=learning.generations(facts.evaluation),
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
