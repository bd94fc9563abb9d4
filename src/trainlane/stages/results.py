"""result.json, from the run's history, and the report that goes with it."""

import contextlib
import json
import shutil
import time
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.errors import Interrupted, explain
from trainlane.evaluation.best import eval_columns
from trainlane.stages.pointers import Artifact
from trainlane.workspace import RunFolder
from trainlane.workspace.files import write_text
from trainlane.workspace.observations import useful_share
from trainlane.workspace.records import Result


def write(run: RunFolder, *, with_report: bool = True, **fields: Any) -> Result:
    state = run.state()
    trainings = [attempt for attempt in state.attempts if attempt.stage == "train"]
    result = Result(
        name=run.name,
        world_size=trainings[-1].world_size if trainings else 0,
        global_batch_size=state.basis.global_batch if state.basis else 0,
        steps=state.trained_steps or max(run.checkpoint_steps(), default=0),
        exported_step=state.exported_step or state.trained_steps,
        resumed_from_step=trainings[-1].first_step if trainings else 0,
        attempts=state.attempts,
        useful_time_share=useful_share(state.attempts),
        **fields,
    )
    result.save(run.result)
    if with_report:
        write_report(run)
    else:
        run.report.unlink(missing_ok=True)  # it would tell of an earlier result
    return result


def amend(run: RunFolder, **changes: Any) -> None:
    kept = Result.load(run.result)
    write(run, dataset=kept.dataset, model=kept.model, evaluation=kept.evaluation, test=kept.test, **changes)


def log_evaluation(run: RunFolder, step: int, evaluation: dict[str, Any]) -> None:
    """Add the exported step's evaluation to metrics.jsonl, if it has none. So the last step can later be the best."""
    scores, rows = eval_columns(evaluation), run.metric_rows()
    last = [row for row in rows if row["step"] == step]
    if scores and not any(row.keys() & scores.keys() for row in last):
        epoch = {"epoch": last[0]["epoch"]} if last and "epoch" in last[0] else {}
        rows.append({"step": step, **epoch, **scores, "time": round(time.time(), 3)})
        write_text(run.metrics, "".join(json.dumps(row) + "\n" for row in rows))


def write_report(run: RunFolder) -> None:
    """Write report.html from what the run's folder holds. No fault of the report may change how the run ends."""
    from trainlane.report import facts, page  # most steps never need jinja2

    try:
        write_text(run.report, page.of_run(facts.Facts(run)))
    except Interrupted:
        raise
    except Exception as error:
        console.warn(f"the report could not be written: {explain(error) or repr(error)}")
        with contextlib.suppress(OSError):
            run.report.unlink()  # it would tell of an earlier result


def attach_report(run: RunFolder, artifact: Artifact) -> None:
    """Copy the report to where KFP shows it."""
    if run.report.exists():
        Path(artifact.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run.report, artifact.path)


def write_failure(run: RunFolder, message: str) -> None:
    """A finished run keeps its result until new training has really begun."""
    with contextlib.suppress(Exception):  # the first error is the one to report
        earlier = Result.peek(run.result)
        if earlier is None or earlier.status == "failed":
            write(run, status="failed", error=message)
        elif earlier.status == "unfinished":
            amend(run, status="failed", error=message)
