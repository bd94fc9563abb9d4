"""Tasks of lm-evaluation-harness. Planning fetches their data into the workspace, where the ranks read it offline."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainlane.data.parallel import chunks
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import suggest
from trainlane.settings.sections.evaluation import is_task_file
from trainlane.workspace import Workspace

_REQUESTS = 16  # that a rank takes at a time. A question's choices mostly stay together, and share a pass
_GROUP = re.compile(r"""^group: *["']?([\w.-]+)""", re.MULTILINE)

# Applies a function to items on all ranks, and gives this one's results by their items' places.
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], dict[int, Any]]


def _name(task: str, metric: str, answer_filter: str) -> str:
    return re.sub(r"\W", "_", "_".join([task, metric] + ([] if answer_filter == "none" else [answer_filter])))


def _load(tasks: Sequence[str], workspace: Workspace) -> tuple[Any, list[Any]]:
    """A task manager, and the tasks and groups that are named."""
    try:
        import datasets.config
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise InputError(f"eval.lm_eval: {error} on this node. Add trainlane[lm-eval] to the image.") from None
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = workspace.lm_eval_data, False
    datasets.config.DOWNLOADED_DATASETS_PATH = workspace.lm_eval_data / "downloads"
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    files = {task: workspace.root / task for task in tasks if is_task_file(task)}
    # lm-eval finds a group only in its index, as it does the tasks that a group names. Building that takes seconds.
    groups = {task: match[1] for task, file in files.items() if (match := _GROUP.search(file.read_text("latin-1")))}
    folders, has_names = [files[task].parent for task in groups], any(task not in files for task in tasks)
    manager, found = TaskManager(include_path=folders, include_defaults=has_names or bool(groups)), []
    for task in dict.fromkeys(tasks):
        if task not in files and task not in manager.all_tasks:
            known = suggest(task, manager.all_tasks)
            raise InputError(f"eval.lm_eval: lm-eval has no task '{task}'.{known} `lm-eval ls tasks` lists them.")
        try:
            with contextlib.chdir(files[task].parent if task in files else workspace.root):
                loaded = manager.load([groups.get(task) or str(files.get(task, task))])
        except Exception as error:  # from YAML, the hub, or the task's own code
            raise InputError(
                f"eval.lm_eval: {task} cannot be loaded ({type(error).__name__}: {error!s:.500})."
            ) from None
        nested = {child for children in loaded["group_map"].values() for child in children}
        found += [item for name, item in (loaded["tasks"] | loaded["groups"]).items() if name not in nested]
    return manager, found


def _aggregates(group: Any, metric: str, answer_filter: str) -> bool:
    wanted = group.aggregate_metric_list or ()
    return any(one.metric == metric and answer_filter in (one.filter_list or [answer_filter]) for one in wanted)


def fetch(tasks: list[str], root: str, offline: str) -> dict[str, bool | None]:
    """Gives the tasks' metrics, each with whether higher is better. `offline` is the user's own HF_HUB_OFFLINE."""
    workspace = Workspace.at(root)
    # The hub's client reads these as it is imported. A pod's home may be read-only.
    os.environ |= dict.fromkeys(("HF_HUB_CACHE", "HF_XET_CACHE"), str(workspace.lm_eval_data / "hub"))
    os.environ["HF_HUB_OFFLINE"] = offline
    manager, found = _load(tasks, workspace)
    try:
        loaded = manager.load(found)
    except ValueError as error:
        raise InputError(f"eval.lm_eval: {error}. Name each task once.") from None
    metrics: dict[str, bool | None] = {}
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(f"eval.lm_eval: {name} needs images, or runs code that the model writes. Remove it.")
        filters = [item["name"] for item in task.config.filter_list or [{"name": "none"}]]
        groups = [group for group in loaded["groups"].values() if task in group.get_all_tasks()]
        for (metric, is_higher), answer_filter in itertools.product(task.higher_is_better().items(), filters):
            owners = [name, *(group.name for group in groups if _aggregates(group, metric, answer_filter))]
            metrics |= {_name(owner, metric, answer_filter): is_higher for owner in owners}
    return metrics


class _AsItIs:
    """The harness ties a module's weights again, which fails where peft trains some rows of the embeddings."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._model(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def score(model: Any, tokenizer: Any, settings: Settings, workspace: Workspace, spread: Spread) -> dict[str, float]:
    """Every rank runs the harness, and answers a share of its requests. Rank 0 gets the metrics."""
    (manager, found), batch_size = _load(settings.eval.lm_eval, workspace), settings.train.batch_size
    from lm_eval import simple_evaluate
    from lm_eval.api.model import LM
    from lm_eval.models.huggingface import HFLM

    device = model.device.type
    precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    stock = HFLM(_AsItIs(model), "causal", tokenizer=tokenizer, batch_size=batch_size, mixed_precision_dtype=precision)

    def shared(method: Callable[..., list[Any]], requests: list[Any]) -> list[Any]:
        parts: list[Any] = [None] * dist.get_world_size()
        mine = spread(lambda some: method(some, disable_tqdm=True), list(chunks(requests, _REQUESTS)))
        dist.all_gather_object(parts, mine)
        replies = {place: some for part in parts for place, some in part.items()}
        return [reply for place in sorted(replies) for reply in replies[place]]

    class Shared(LM):  # type: ignore[misc]
        def loglikelihood(self, requests: list[Any]) -> list[Any]:
            return shared(stock.loglikelihood, requests)

        def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
            return shared(stock.loglikelihood_rolling, requests)

        def generate_until(self, requests: list[Any]) -> list[Any]:
            return shared(stock.generate_until, requests)

    made = simple_evaluate(Shared(), tasks=found, task_manager=manager, bootstrap_iters=0, log_samples=False)
    return {
        _name(task, *key.split(",", 1)): float(value)
        for task, values in (made["results"] if made else {}).items()
        for key, value in values.items()
        if "," in key and "_stderr," not in key and not isinstance(value, str | None)
    }
