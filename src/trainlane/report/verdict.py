"""A run in three statements: how it ended, what carried its traffic, and what limited its speed."""

from dataclasses import replace

from trainlane import console
from trainlane.evaluation import best
from trainlane.report import classes, inputs, learning, scores, speed, utilisation, words
from trainlane.report.facts import Facts
from trainlane.report.words import Statement
from trainlane.workspace import nccl_log
from trainlane.workspace.models import superseded
from trainlane.workspace.observations import Level, merged
from trainlane.workspace.records import Result, Verdict

_FABRIC_CHECKS = ("rdma", "transport", "slow-node", "variables", "interfaces")
_FINDINGS = {
    "better": "better than {}",
    "worse": "worse than {}",
    "no clear difference": "no clear difference from {}",
    "too few samples": "too few samples to compare with {}",
}


def statements(facts: Facts) -> list[Statement]:
    return [_result(facts), *of_machines(facts)]


def of_machines(facts: Facts) -> list[Statement]:
    if facts.run.is_evaluation:
        return []
    is_tcp = any(t.kind == "tcp" and not t.is_loopback for t in facts.transports)
    limit = speed.limit(facts.splits, facts.settings, is_tcp=is_tcp, cause=inputs.cause(facts))
    if used := utilisation.of(facts.splits):
        limit = replace(limit, text=f"{limit.text} {used}")
    return [_transport(facts), limit]


def finding(facts: Facts) -> str:
    """How the model stands to the one that was current, if the gate compared them."""
    gate = facts.gate
    return _FINDINGS[gate.comparison.finding].format(gate.compared_with) if gate and gate.comparison else ""


def _warnings(facts: Facts) -> list[str]:
    found = [learning.sanity_warning(facts.evaluation), classes.never_right_warning(facts.evaluation)]
    if facts.valid_settings and facts.exported_step:
        found.append(best.overfitting_warning(facts.metric_rows, facts.valid_settings, facts.exported_step))
    if seen := facts.scores.get("trained_on"):
        found.append(f"The model was trained on {seen:,} of these samples, so its scores flatter it.")
    return list(filter(None, found))


def _training(facts: Facts, result: Result) -> str:
    if facts.run.is_evaluation:
        return "Nothing was trained."
    text = f"Trained for {console.count(facts.steps, 'step')}" if facts.steps else "Ran to its end"
    text += f" on {console.count(result.world_size, 'rank')}"
    if restarts := sum(attempt.cause != "finished" for attempt in facts.trainings):
        text += f", with {console.count(restarts, 'restart')}"
    if facts.exported_step and facts.exported_step != result.steps:
        text += f"; step {facts.exported_step:,} was exported"
    return f"{text}."


def _reached(facts: Facts, name: str) -> str:
    text = f"It has {words.label(name)} {words.score(name, facts.scores[name])}{scores.own_interval(facts)}"
    if samples := facts.scores.get("samples"):
        text += f" on {console.count(int(samples), 'evaluation sample')}"
    if (before := facts.scores.get(f"base_{name}")) is not None:
        text += f", where the base model has {words.score(name, before)}"
    return f"{text}."


def _decision(facts: Facts, gate: Verdict) -> str:
    text = f"The gate {'passed' if gate.passed else 'refused'} the model: {gate.reason.rstrip('.')}."
    if gate.published:
        later = superseded(facts.run.workspace, gate.published)
        text += f" It {'was' if later else 'is'} published as {gate.published}{later}."
    return text


def _result(facts: Facts) -> Statement:
    result = facts.result
    if result is None:
        text = f"The run has no result after {console.count(facts.steps, 'step')}: it is still going, or was killed."
        return Statement("Result", "Not finished", text, "The same name continues a run that was killed.", "warning")
    if result.status == "failed":
        cause, _, advice = (result.error or "No cause was recorded.").partition("\n")
        is_stopped = bool(facts.attempts) and facts.attempts[-1].cause == "stopped"
        return Statement("Result", "Stopped" if is_stopped else "Failed", cause, advice, "error")
    gate, name, warnings = result.gate, facts.main_score, _warnings(facts)
    headline = "Not yet judged" if result.status == "unfinished" else result.status.capitalize()
    if gate and gate.published:
        headline = "Published"
    if warnings and result.status == "succeeded":
        headline += " with a warning" if len(warnings) == 1 else " with warnings"
    figure = f"{words.label(name)} {words.score(name, facts.scores[name])}" if name else ""
    if summary := ", ".join(filter(None, [figure, finding(facts)])):
        headline += f": {summary}"
    lines = [_decision(facts, gate)] if gate else []
    if not gate and facts.settings.get("gate.metric") and not facts.run.is_evaluation:
        lines.append("The gate has yet to judge the model.")
    lines.append(f"{_training(facts, result)} {_reached(facts, name) if name else ''}".strip())
    is_suspect = warnings or result.status == "unfinished"
    level: Level = "error" if result.status == "rejected" else "warning" if is_suspect else "ok"
    return Statement("Result", headline, "\n".join(lines), "\n".join(warnings), level)


def _transport(facts: Facts) -> Statement:
    if not facts.surveys and facts.steps:
        return Statement("Transport", "Unavailable", "The transport is unavailable: the nodes' records are gone.")
    if not facts.surveys:
        return Statement("Transport", "Not exercised", "No node got as far as using the network.")
    headline, text = nccl_log.summarize(facts.transports)
    if not facts.transports and facts.settings.get("cluster.nodes") == 1:
        headline, text = "Not exercised", "The network was not exercised: the run had one node."
    elif not facts.transports and facts.settings.get("train.script"):
        text = "The transport is unavailable: the script left no NCCL log, and gloo keeps none."
    counted, agrees = _counters(facts)
    if bandwidth := facts.probe.bus_bandwidth:
        counted += f" Pre-flight's all-reduce reached {console.size(bandwidth)}/s."
    # Judged again, since a channel that was opened after pre-flight may have fallen back.
    last_word = nccl_log.judge(facts.transports, facts.settings.get("network.rdma", "auto"), facts.surveys)
    about = [last_word, *(finding for finding in facts.findings if finding.check in _FABRIC_CHECKS)]
    faults = [(where, finding) for where, finding in merged(about) if finding.level != "ok"]
    advice = "\n".join(
        f"{where.capitalize()}: {finding}" if where else str(finding).replace(text, "").strip()
        for where, finding in faults[:2]
    )
    is_used = any(t.kind in ("rdma", "tcp") and not t.is_loopback for t in facts.transports)
    level: Level | None = faults[0][1].level if faults else "warning" if not agrees else "ok" if is_used else None
    return Statement("Transport", headline, text + counted, advice, level)


def _sent(facts: Facts, ending: str) -> float | None:
    """What all nodes' counters of this name rose by, or None where no node has one."""
    columns = (column for node in facts.hardware.values() for name, column in node.items() if name.endswith(ending))
    totals = [column.total for column in columns]
    return sum(totals) if totals else None


def _counters(facts: Facts) -> tuple[str, bool]:
    """What the counters say to the ranks' claim, and whether they bear it out."""
    part = f" on the first {len(facts.hardware)} nodes" if len(facts.hardware) < len(facts.surveys) else ""
    if any(transport.kind == "rdma" for transport in facts.transports):
        if (sent := _sent(facts, "_rdma_sent_bytes_per_s")) is None:
            return " The RDMA port counters are unavailable.", True
        if not sent:
            return " But the RDMA port counters did not move, so they do not confirm it.", False
        return f" The RDMA port counters confirm it: {console.size(sent)} sent{part}.", True
    used = {device for t in facts.transports if t.kind == "tcp" and not t.is_loopback for device in t.devices}
    if not facts.transports:
        used = {name for survey in facts.surveys for name in survey.interfaces}
    moved = [
        f"{console.size(n)} sent on {name}" for name in sorted(used) if (n := _sent(facts, f"{name}_tx_bytes_per_s"))
    ]
    return f" The counters show {' and '.join(moved)}{part}." if moved else "", True
