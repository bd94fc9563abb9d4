"""Searches the layouts of a run for the cheapest that fits. Each is judged by the same estimate as the run's own."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.settings import Settings
from trainlane.settings.fields import TEXT
from trainlane.tasks.norms import batch_norms
from trainlane.training.estimation.needs import Needs
from trainlane.workspace.estimates import Alternative, Estimate

# Roughly the factor by which each makes a step dearer. Those that change what is learnt come after all that do not.
_HALF_BATCH = 1.04
_RECOMPUTING = 1.3
_PARALLELISM = {"ddp": 1.0, "hybrid": 1.1, "fsdp": 1.2}
_OFFLOAD = 5.0
_QLORA = 3.0
_ADAPTERS_FOR_FULL = 1000.0
_MOST_NODES = 16  # times the run's own
_HEADROOM = 1.1  # that a faster layout must leave, since the run's own works


@dataclass(frozen=True)
class _Layout:
    batch_size: int
    gradient_checkpointing: bool
    parallelism: Any
    cpu_offload: bool
    method: str
    nodes: int

    @property
    def is_valid(self) -> bool:
        return not self.cpu_offload if self.parallelism == "ddp" else self.method != "qlora"

    def cost(self, own: "_Layout") -> float:
        return float(
            _HALF_BATCH ** math.log2(own.batch_size / self.batch_size)
            * (_RECOMPUTING if self.gradient_checkpointing else 1)
            * _PARALLELISM[self.parallelism]
            * (_OFFLOAD if self.cpu_offload else 1)
            * (_QLORA if self.method == "qlora" else 1)
            * (_ADAPTERS_FOR_FULL if own.method == "full" != self.method else 1)
            * (self.nodes / own.nodes)
        )


class _Search:
    def __init__(self, settings: Settings, folder: Path, needs: Needs) -> None:
        train, cluster = settings.train, settings.cluster
        self._settings, self._folder, self._footprint = settings, folder, needs.footprint
        self._global_batch = train.global_batch(cluster.world_size)
        self._has_batch_norm = bool(batch_norms(needs.footprint.model))
        fields = (train.batch_size, train.gradient_checkpointing, train.parallelism, train.cpu_offload)
        self._own = _Layout(*fields, settings.model.method, cluster.nodes)

    def _layouts(self) -> list[_Layout]:
        """The cheapest first."""
        own, cluster = self._own, self._settings.cluster
        fewest = min(2 if self._has_batch_norm else 1, own.batch_size)
        methods = ["full", "lora", "qlora"]
        can_offload = cluster.has_gpus and self._settings.train.precision != "fp16"
        most = 1 if cluster.launcher == "local" else _MOST_NODES
        choices = itertools.product(
            dict.fromkeys(max(own.batch_size >> shift, fewest) for shift in range(own.batch_size.bit_length())),
            (False, True) if self._footprint.can_recompute else (False,),
            _PARALLELISM,
            (False, True) if can_offload else (own.cpu_offload,),
            methods[methods.index(own.method) :] if self._settings.kind == TEXT else [own.method],
            [own.nodes << shift for shift in range(most.bit_length())],
        )
        layouts = (layout for layout in itertools.starmap(_Layout, choices) if layout.is_valid)
        # On one node, `hybrid` is `fsdp` by another name.
        layouts = (one for one in layouts if one.parallelism in ("ddp", own.parallelism, "fsdp") or one.nodes > 1)
        return sorted(layouts, key=lambda layout: layout.cost(own))

    def _changes(self, layout: _Layout) -> dict[str, Any]:
        sections = {"method": "model", "nodes": "cluster"}
        changed = {key: value for key, value in asdict(layout).items() if value != getattr(self._own, key)}
        changes = {f"{sections.get(key, 'train')}.{key}": value for key, value in changed.items()}
        train, ranks = self._settings.train, layout.nodes * self._settings.cluster.processes
        wanted = max(self._global_batch, ranks)  # a rank without a sample would only hold weights
        kept = train.global_batch_size or layout.batch_size * train.accumulation_steps * ranks
        if not kept == wanted == self._global_batch and changed.keys() & {"batch_size", "nodes"}:
            changes["train.global_batch_size"] = wanted
            changes |= {"train.accumulation_steps": 1} if train.accumulation_steps != 1 else {}
        return changes

    def _needs(self, changes: dict[str, Any]) -> Needs:
        sections: dict[str, dict[str, Any]] = {}
        for key, value in changes.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        return Needs(self._settings.replace(**sections), self._folder)

    def _fitting(self, layouts: list[_Layout], *, may_grow: bool, headroom: float = 1) -> Iterator[Alternative]:
        """With `may_grow`, cluster.memory is raised where that is all that is missing."""
        for changes in map(self._changes, layouts):
            needs = self._needs(changes)
            found, more = needs.estimate(), []
            if found.gpu_bytes * headroom > (self._settings.cluster.gpu_memory or math.inf):
                continue
            if not found.fits and may_grow:
                found = self._needs(changes | {"cluster.memory": needs.enough_memory()}).estimate()
                more = [f"cluster.memory={found.node_memory >> 30}Gi"]
            if found.fits:
                overrides = [f"{key}={str(value).lower()}" for key, value in changes.items()]
                yield Alternative(overrides=overrides + more, **found.model_dump(include=set(Alternative.model_fields)))

    def fix(self) -> Alternative | None:
        others = [layout for layout in self._layouts() if layout.cost(self._own) > self._own.cost(self._own)]
        return next(self._fitting([self._own, *others], may_grow=True), None)

    def faster(self) -> Alternative | None:
        own = self._own
        if self._settings.cluster.world_size == 1:  # there is nothing to send
            own = replace(own, parallelism="ddp")
        alike = (layout for layout in self._layouts() if (layout.method, layout.nodes) == (own.method, own.nodes))
        cheaper = [layout for layout in alike if layout.cost(own) * _HALF_BATCH < own.cost(own)]
        return next(self._fitting(cheaper, may_grow=False, headroom=_HEADROOM), None)


def _problems(settings: Settings, found: Estimate) -> list[str]:
    cluster = settings.cluster
    limits = (
        ("A rank", found.gpu_bytes, "cluster.gpu_memory", cluster.gpu_memory),
        ("A node", found.host_bytes, "cluster.memory", cluster.memory),
    )
    return [
        f"{who} would need about {console.memory(needed)}, and {key} is {console.memory(limit)}."
        for who, needed, key, limit in limits
        if limit and needed > limit
    ]


def assess(values: dict[str, Any], folder: str) -> dict[str, Any]:
    """From settings to an `Estimate`, both as JSON values."""
    settings = Settings.model_validate(values)
    needs = Needs(settings, Path(folder))
    found, search = needs.estimate(), _Search(settings, Path(folder), needs)
    if found.fits:
        found.faster = search.faster()
    else:
        found.problems, found.fix = _problems(settings, found), search.fix()
    return found.model_dump(mode="json")
