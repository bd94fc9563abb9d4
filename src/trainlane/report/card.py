"""A published version's model card, with the front matter that the Hugging Face Hub reads."""

import re

import yaml

from trainlane import console
from trainlane.escaping import printable
from trainlane.redaction import safe_line
from trainlane.report.words import moment
from trainlane.settings import Settings, dump
from trainlane.workspace.models import PROVENANCE, Provenance
from trainlane.workspace.records import Verdict

_SHOWN_CLASSES = 50


def _code(value: object) -> str:
    """Names come from users' files, and must not become markup or leave their cell."""
    return "`" + re.sub(r"[`|]", " ", safe_line(value)) + "`"


def _comparison(verdict: Verdict) -> list[str]:
    if (found := verdict.comparison) is None:
        return []
    interval = "{:+.3g} to {:+.3g}".format(*found.interval) if found.interval else "none"
    return [
        f"\n## Compared with {verdict.compared_with}\n",
        "| | |\n|---|---|",
        f"| Finding | {found.finding} |",
        f"| {_code(verdict.metric)} | {found.value:.6g}, against {found.current_value:.6g} |",
        f"| {100 * found.confidence:g}% interval of the difference | {interval} |",
        f"| Samples | {found.samples:,} |",
        f"| Left out | {found.trained_on:,} that a model was trained on, {found.of_new_classes:,} of new classes |",
    ]


def model_card(name: str, version: str, made: Provenance) -> str:
    settings = Settings.model_validate(made.settings)
    front = {"tags": ["trainlane"], **settings.spec.card_metadata(settings)}
    facts = {
        "Model": _code(settings.model.name),
        "Data": f"{_code(', '.join(settings.data.sources))}, digest {_code(made.dataset_digest)}",
        **({"Evaluation data": _code(settings.data.eval_source)} if settings.data.eval_source else {}),
        "Run": f"{_code(made.run)}, {made.steps:,} steps",
        "Published": f"{moment(made.time)} by Trainlane {made.trainlane}",
        "Gate": _code(made.verdict.reason),
        "Replaces": made.replaces or "nothing",
    }
    if made.started_from:
        facts["Continued from"] = ", which continued from ".join(
            f"{_code(adapter.get('name'))} (SHA-256 {_code(adapter.get('sha256', '')[:12])})"
            for adapter in made.started_from
        )
    if made.verdict.conditions:
        facts["Conditions met"] = ", ".join(_code(condition.text) for condition in made.verdict.conditions)
    if made.classes:
        facts["Classes"] = console.some(list(map(_code, made.classes)), _SHOWN_CLASSES)
    lines = [
        f"---\n{yaml.safe_dump(front)}---\n",
        f"# {name} {version}\n",
        "| | |\n|---|---|",
        *(f"| {label} | {text} |" for label, text in facts.items()),
        "\n## Evaluation\n",
        "On the evaluation split of the data above. The figures say nothing of other data.\n",
        "| Metric | Value |\n|---|---|",
        *(f"| {_code(metric)} | {value:.6g} |" for metric, value in made.evaluation.items()),
        *_comparison(made.verdict),
        "\n## Recipe\n",
        *(f"    {printable(line)}" for line in dump(settings, brief=True).splitlines()),
        f"\n`{PROVENANCE}` has every setting, and each file's checksum.\n",
    ]
    return "\n".join(lines)
