"""The report's part on how the run came about: its attempts, its failure, its data and its provenance."""

import contextlib
import os

from trainlane import console
from trainlane.data.splits import SPLIT_NAMES
from trainlane.report import words
from trainlane.report.facts import Facts, flattened
from trainlane.report.words import Table
from trainlane.settings import Settings
from trainlane.workspace import nccl_log
from trainlane.workspace.observations import useful_share
from trainlane.workspace.records import Failure, JobSpec

_LOG_BYTES = 12_000
_LOG_LINES = 40


def attempts(facts: Facts) -> Table:
    rows = []
    for attempt in facts.attempts:
        spec, transports = JobSpec.peek(facts.run.attempt(attempt.name).spec), facts.observed(attempt).transports()
        has_steps = attempt.stage == "train" and attempt.last_step > 0
        share = useful_share([attempt]) if has_steps else None
        rows.append(
            [
                attempt.name + (" (the published model)" if spec and spec.model and facts.trainings else ""),
                words.moment(attempt.started),
                words.duration(attempt.ended - attempt.started) if attempt.ended else "",
                words.duration(attempt.evaluation_seconds) if attempt.evaluation_seconds else "",
                str(attempt.world_size),
                nccl_log.summarize(transports)[0] if transports else "",
                f"{attempt.first_step:,} to {attempt.last_step:,}" if has_steps else "",
                f"{attempt.steps_lost:,}" if has_steps else "",
                "" if share is None else f"{share:.0%}",
                f"{attempt.cause}: {attempt.message}" if attempt.message else attempt.cause,
            ]
        )
    header = ["Attempt", "Started", "Took", "Evaluating", "Ranks", "Transport", "Steps", "Steps lost", "Useful time"]
    note = "Useful time is the share of an attempt, up to its export, spent on steps that were kept."
    return Table([*header, "Cause"], rows, note).trimmed()


def evidence(facts: Facts) -> dict[str, str]:
    """For a run whose last job failed: the first traceback, and the end of that node's log."""
    if facts.status != "failed" or not facts.attempts or facts.attempts[-1].cause == "finished":
        return {}
    folder = facts.run.attempt(facts.attempts[-1].name)
    failures = filter(None, map(Failure.peek, folder.failures()))
    first = min(failures, key=lambda failure: (failure.cause == "peer", failure.time), default=None)
    node = (first.node if first else 0) or 0
    found = {f"Traceback of rank {first.rank}": first.traceback[-_LOG_BYTES:]} if first else {}
    with contextlib.suppress(OSError), folder.log(node).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        found[f"End of logs/{folder.name}/{folder.log(node).name}"] = "\n".join(lines)
    return {title: text for title, text in found.items() if text}


def data_notes(facts: Facts) -> list[tuple[str, str]]:
    """Each with its level."""
    if not (manifest := facts.manifest):
        return []
    source = str(facts.settings.get("data.source", "the source")).rstrip("/")
    counts = [f"{split.samples:,} {SPLIT_NAMES.get(name, name)}" for name, split in manifest.splits.items()]
    *others, last = counts or ["no"]
    sizes = f"{', '.join(others)} and {last}" if others else last
    stored = console.size(sum(split.bytes for split in manifest.splits.values()))
    classes = f" in {len(manifest.classes):,} classes" if manifest.classes else ""
    notes = [("note", note) for note in (f"{sizes} samples{classes}, {stored}", *manifest.notes)]
    return notes + [("warning", warning.replace("SOURCE/", f"{source}/")) for warning in manifest.warnings]


def provenance(facts: Facts) -> dict[str, str]:
    basis, first = facts.run.state().basis, facts.surveys[0] if facts.surveys else None
    variables = first.environment.items() if first else ()
    found = {
        "Data": facts.sources,
        "Evaluation data": facts.settings.get("data.eval_source"),
        "Data digest": facts.data_digest,
        "Base model digest": basis and basis.base_model_digest,
        "Continued from": facts.settings.get("model.adapter"),
        "Global batch": basis and basis.global_batch,
        "Launcher": facts.attempts and facts.attempts[-1].launcher,
        "Image": (first and first.image) or facts.settings.get("cluster.image") or "none",
        "Versions": first and ", ".join(map(" ".join, first.versions.items())),
        "Fabric variables": "\n".join(f"{name}={value}" for name, value in variables if name != "NCCL_DEBUG_FILE"),
    }
    return {name: str(value) for name, value in found.items() if value}


def settings(facts: Facts) -> tuple[dict[str, str], dict[str, str]]:
    """Those that were chosen, and those left at their defaults."""
    defaults = dict(flattened(Settings.model_construct().model_dump(mode="json")))
    texts = {key: words.setting_text(value) for key, value in facts.settings.items()}
    chosen = {key: text for key, text in texts.items() if facts.settings[key] != defaults.get(key)}
    return chosen, {key: text for key, text in texts.items() if key not in chosen}
