"""The sections put together. docs/settings.md is generated from this."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator
from pydantic.fields import FieldInfo

from trainlane.errors import InputError
from trainlane.settings import unsupported
from trainlane.settings.fields import IMAGE, TEXT, Section, setting
from trainlane.settings.sections.cluster import Cluster
from trainlane.settings.sections.data import Data
from trainlane.settings.sections.dpo import Dpo
from trainlane.settings.sections.evaluation import Eval, lm_eval_direction, metric_name
from trainlane.settings.sections.gate import Gate
from trainlane.settings.sections.handover import Export, Mlflow, Registry
from trainlane.settings.sections.model import Lora, Model
from trainlane.settings.sections.monitor import Monitor
from trainlane.settings.sections.network import Network
from trainlane.settings.sections.slurm import Slurm, parse_cores
from trainlane.settings.sections.train import Train
from trainlane.tasks import registry
from trainlane.tasks.spec import TaskSpec

FILES = "files"  # the kind of data that is left as it is, for a user's script to read

# Datasets and drop-in runs that are older than these settings keep their keys.
_KEYED_WHEN_SET = (
    "data.encoding",
    "data.pixel_range",
    "data.crop_mode",
    "data.max_side",
    "data.chat_template_kwargs",
    "data.special_tokens",
    "data.sample_by",
    "model.new_tokens",
    "model.router_aux_loss_coef",
    "model.freeze",
    "train.mixup",
    "train.cutmix",
    "train.class_weights",
    "train.ema",
    "dpo.beta",
)
_OF_OUR_TASKS = ("model.adapter", "model.freeze", "train.mixup", "train.cutmix", "train.class_weights")


@dataclass(frozen=True)
class Entry:
    """One setting under its dotted key."""

    key: str
    value: Any
    field: FieldInfo
    only: str
    free: bool
    keyed: bool
    old: list[str]  # its flags and variables in the drop-in commands


class Settings(Section):
    task: str = setting(
        registry.DEFAULT_TASK,
        f"What the model learns: `{'`, `'.join(registry.TASKS)}`, or [your own](own-code.md) `module:Class`.",
    )
    data: Data = Data()
    model: Model = Model()
    lora: Lora = setting(Lora(), "", only=TEXT)
    dpo: Dpo = setting(Dpo(), "", only="dpo")
    train: Train = Train()
    eval: Eval = setting(Eval(), "", only=TEXT, free=True)
    cluster: Cluster = setting(Cluster(), "", free=True)
    slurm: Slurm = setting(Slurm(), "", free=True)
    network: Network = setting(Network(), "", free=True)
    monitor: Monitor = setting(Monitor(), "", free=True)
    gate: Gate = setting(Gate(), "", free=True)
    export: Export = setting(Export(), "", only=IMAGE, free=True)
    mlflow: Mlflow = setting(Mlflow(), "", free=True)
    registry: Registry = setting(Registry(), "", free=True)

    @field_validator("task")
    @classmethod
    def _names_a_task(cls, task: str) -> str:
        if task not in registry.TASKS and not re.fullmatch(r"\w+(\.\w+)*:\w+", task):
            unsupported.refuse(task)
            names = ", ".join(map(repr, registry.TASKS))
            raise ValueError(f"should be {names}, or your own as module:Class, such as my_task:MyTask")
        return task

    @model_validator(mode="after")
    def _own_code_fits(self) -> Self:
        """These span sections, so they are worded in full."""
        train = self.train
        if train.script and ":" in self.task:
            raise InputError(f"train.script replaces the loop that would run the task {self.task}. Remove one of them.")
        if self.has_own_code and self.eval != Eval():
            raise InputError(
                "The eval settings apply to task=causal-lm without train.script. Your own code computes its own "
                "metrics, so remove them."
            )
        replaced = (*_OF_OUR_TASKS, *(["train.ema"] if train.script else [])) if self.has_own_code else ()
        for key in (key for key in replaced if operator.attrgetter(key)(self)):
            raise InputError(f"{key} does not apply to your own task or script. Remove it, and do that in your code.")
        if self.export.formats and not self.spec.served:
            raise InputError("export.formats does not apply to this task or script, which writes its own files.")
        if train.script and (self.cluster.min_nodes or self.cluster.nodes) < self.cluster.nodes:
            raise InputError("cluster.min_nodes does not apply to train.script, whose global batch we cannot keep.")
        has_stray_code = (train.code or train.files) and not self.eval.functions
        if not self.has_own_code and (has_stray_code or self.spec is not registry.builtin(self.task)):
            key = ("train.code" if train.code else "train.files") if has_stray_code else "data.kind"
            raise InputError(f"{key} applies to your own task or train.script, and this run has neither. Remove it.")
        if self.kind == FILES and self.data.mix:
            raise InputError("data.mix does not apply, as the script reads its own data. Set data.source.")
        if self.kind == FILES and not train.script:
            raise InputError("data.kind=files applies only to train.script. A task gets images or text.")
        return self

    @property
    def rank_cores(self) -> list[set[int]]:
        """The cores to bind each local rank to. Empty where the launcher does not hand out whole nodes."""
        return [set(parse_cores(text)) for text in self.slurm.rank_cores] if self.cluster.launcher == "slurm" else []

    @property
    def has_own_code(self) -> bool:
        return bool(self.train.script) or ":" in self.task

    @property
    def has_library_model(self) -> bool:
        """Whether `model.name` stands for an image model's files, which timm or transformers builds."""
        return "/" in self.model.name and self.kind == IMAGE and not self.has_own_code

    @property
    def spec(self) -> TaskSpec:
        has_script = bool(self.train.script)
        kind = FILES if has_script and not self.data.sources else self.data.kind
        return registry.spec_for(self.task, kind, has_script=has_script)

    @property
    def metrics(self) -> dict[str, Literal["higher", "lower"]]:
        """What the evaluation reports, the main one first, and which way is better. Empty if only the code knows."""
        generated: dict[str, Literal["higher", "lower"]] = dict.fromkeys(self.eval.names, "higher")
        for name in map(metric_name, self.eval.functions):
            if (self.gate if self.gate.metric == name else Gate(metric=name)).higher_is_better is False:
                generated[name] = "lower"
        return {**generated, **self.spec.metrics, **{name: lm_eval_direction(name) for name in self.lm_eval_metrics}}

    @property
    def lm_eval_metrics(self) -> list[str]:
        """Those that the gate names and that can only be lm-eval's. Planning asks it whether it has them."""
        named = [self.gate.metric, *(wanted.metric for wanted in self.gate.requirements)] if self.eval.lm_eval else []
        return [name for name in named if name not in ("", *self.spec.metrics, *self.eval.names)]

    @property
    def kind(self) -> str:
        """The built-in task whose data and settings this run has, or `FILES`."""
        return registry.TASK_OF_MODALITY.get(self.spec.modality, FILES)

    def dataset_options(self) -> dict[str, Any]:
        """The settings that shape this run's shards."""
        keyed = (entry for entry in self._hashed() if entry.keyed and entry.only in ("", self.kind))
        return {entry.key.partition(".")[2]: entry.value for entry in keyed}

    def fixed_options(self) -> dict[str, Any]:
        """The settings that a run cannot change, for a key that names the run."""
        return {entry.key: entry.value for entry in self._hashed() if not entry.free}

    def _hashed(self) -> Iterator[Entry]:
        return (e for e in self.entries() if e.key not in _KEYED_WHEN_SET or e.value != e.field.default)

    def entries(self) -> Iterator[Entry]:
        """Every setting. Each takes on what its section declares."""
        for name, outer in Settings.model_fields.items():
            section = getattr(self, name)
            fields = type(section).model_fields if isinstance(section, Section) else {"": outer}
            for inner, field in fields.items():
                marks = [item.json_schema_extra for item in (field, outer)]
                only, free, keyed, old = (
                    next((mark[kind] for mark in marks if isinstance(mark, dict) and mark[kind]), "")
                    for kind in ("only", "free", "keyed", "old")
                )
                key, value = (f"{name}.{inner}", getattr(section, inner)) if inner else (name, section)
                yield Entry(key, value, field, str(only), bool(free), bool(keyed), str(old).split())

    def replace(self, **sections: dict[str, Any]) -> Self:
        """A copy with some fields changed: `replace(train={"epochs": 2})`."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)
