"""What a language model is scored by, beyond its loss."""

import re
from typing import Literal

from pydantic import field_validator

from trainlane.settings.fields import Names, Section, setting

METRICS = ("exact_match", "last_number", "json_match", "tool_call_match")

_TAKEN = re.compile(r"loss|perplexity|samples|tokens|cut_answers|generations|(base|adapter)_.*")
_LOWER_IS_BETTER = re.compile(r"_(perplexity|bits_per_byte|brier_score|ter)(_|$)")


def metric_name(given: str) -> str:
    return given.rpartition(":")[2]


def is_task_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


def lm_eval_direction(metric: str) -> Literal["higher", "lower"]:
    """As far as the name tells. Planning holds it to what the task says."""
    return "lower" if _LOWER_IS_BETTER.search(metric) else "higher"


class Eval(Section):
    metrics: Names = setting(
        [],
        f"[Metrics of generated answers](fine-tuning.md#metrics-of-generated-answers): `{'`, `'.join(METRICS)}`, "
        "or your own `module:function`.",
    )
    max_new_tokens: int = setting(256, "The longest answer that is generated for those metrics.", ge=1)
    lm_eval: Names = setting(
        [], "[Tasks of lm-evaluation-harness](fine-tuning.md#lm-eval-tasks), by name or as YAML files."
    )

    @field_validator("metrics")
    @classmethod
    def _names_metrics(cls, metrics: list[str]) -> list[str]:
        names = list(map(metric_name, metrics))
        for given, name in zip(metrics, names, strict=True):
            if given not in METRICS and not re.fullmatch(r"\w+(\.\w+)*:\w+", given):
                raise ValueError(f"'{given}' should be one of {', '.join(METRICS)}, or your own as module:function")
            if _TAKEN.fullmatch(name) or names.count(name) > 1:
                raise ValueError(f"the evaluation already has a '{name}'. Give each metric a name of its own")
        return metrics

    @property
    def names(self) -> list[str]:
        """Those that the evaluation gives to `metrics`."""
        return list(map(metric_name, self.metrics))

    @property
    def functions(self) -> list[str]:
        """The user's own metrics."""
        return [name for name in self.metrics if ":" in name]
