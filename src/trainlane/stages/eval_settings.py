"""The `eval` settings in the steps: checked before training, and compared with those of a run's last evaluation."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from trainlane import console
from trainlane.data.sources import local_path
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.settings.sections.evaluation import is_task_file
from trainlane.tasks.ask import ask
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.records import JobSpec


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    """Name lm-eval's task files so that every step finds the same."""
    try:
        tasks = [
            workspace.portable(local_path(task, folders)) if is_task_file(task) else task
            for task in settings.eval.lm_eval
        ]
    except InputError as error:
        raise InputError(f"eval.lm_eval: {error}") from None
    return settings.replace(eval={"lm_eval": tasks})


def fetch_lm_eval(settings: Settings, workspace: Workspace) -> None:
    """Load the tasks with their data, and hold the gate to the metrics that they have."""
    if not settings.eval.lm_eval:
        return
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("eval.lm_eval needs lm-evaluation-harness. Install it with: pip install 'trainlane[lm-eval]'")
    if settings.train.best_metric in settings.lm_eval_metrics:
        raise InputError(
            f"train.best_metric is '{settings.train.best_metric}', but lm-eval's tasks run only after training. "
            "Choose loss, or one of eval.metrics."
        )
    console.note("loading lm-eval's tasks")
    given = (settings.eval.lm_eval, str(workspace.root), os.environ.get("HF_HUB_OFFLINE", "0"))
    found: dict[str, bool | None] = ask("trainlane.tasks.causal_lm.harness:fetch", *given)
    known = [name for name in settings.metrics if name not in settings.lm_eval_metrics]
    for name in found.keys() & set(known):
        raise InputError(f"eval.metrics and eval.lm_eval both have a metric '{name}'. Rename your function.")
    known += found
    for name in settings.lm_eval_metrics:
        if name not in found:
            raise InputError(
                f"The gate names '{name}'. The evaluation has {', '.join(known[:20])}"
                f"{', ...' if len(known) > 20 else '.'}{suggest(name, known)}"
            )
    gate = settings.gate
    is_higher = found.get(gate.metric)
    if is_higher is not None and is_higher != gate.higher_is_better:
        better = "higher" if is_higher else "lower"
        raise InputError(f"lm-eval says that a {better} {gate.metric} is better. Set gate.better={better}.")


def have_changed(settings: Settings, run: RunFolder) -> bool:
    """Whether the run's evaluation was made with others, or before a task's file was last written."""
    attempt = run.state().evaluated_by
    if not attempt or not (spec := JobSpec.peek(path := run.attempt(attempt).spec)):
        return False
    files = (run.workspace.root / task for task in settings.eval.lm_eval if is_task_file(task))
    is_edited = any(file.stat().st_mtime > path.stat().st_mtime for file in files)
    return is_edited or Settings.model_validate(spec.settings).eval != settings.eval
