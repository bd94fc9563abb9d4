"""What a model must reach to be published, and where it goes."""

import operator
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, field_validator, model_validator

from trainlane.settings.fields import Section, setting

_LOWER = re.compile(r"loss|perplexity|error|(^|_)(ppl|r?mse|mae|[wc]er)($|_)", re.IGNORECASE)
_HIGHER = re.compile(r"accuracy|precision|recall|bleu|rouge|(^|_)(acc|f1|auc|iou)($|_)", re.IGNORECASE)
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"([^\s<>=,]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


class Requirement(NamedTuple):
    """One of `gate.require`."""

    text: str
    metric: str
    operator: str
    bound: float

    def holds(self, value: float) -> bool:
        return bool(_OPERATORS[self.operator](value, self.bound))


def _conditions(value: Any) -> Any:
    """Commas or spaces part the conditions. Those around an operator are dropped."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("should be a list of conditions, such as [macro_f1>=0.8, loss<1]")
    texts = re.sub(r" ?([<>]=?) ?", r"\1", " ".join(",".join(items).split())).replace(",", " ").split()
    for text in texts:
        if not _CONDITION.fullmatch(text):
            raise ValueError(
                f"'{text}' should be a metric, one of >=, <=, > and <, and a number, such as macro_f1>=0.8. "
                "In a shell, put quotes around it"
            )
    return texts


class Gate(Section):
    metric: str = setting(
        "",
        "The metric to judge by, such as `accuracy` or `perplexity`. "
        "Unset: publish nothing, or with `require` the task's main metric.",
    )
    min: float | None = setting(None, "Refuse a model whose metric is lower.")
    max: float | None = setting(None, "Refuse a model whose metric is higher.")
    require: Annotated[list[str], BeforeValidator(_conditions)] = setting(
        [], "Conditions that the evaluation must all meet, such as `macro_f1>=0.8`."
    )
    no_worse: bool = setting(True, "Refuse a model that is worse than the current one on this run's evaluation data.")
    better: Literal["auto", "higher", "lower"] = setting(
        "auto", "Which way the metric improves. `auto` goes by its name, or else by the one bound that is set."
    )
    tolerance: float = setting(0.0, "How much worse than the current model still counts as no worse.", ge=0)
    confidence: float | None = setting(
        None,
        "How sure it must be that a model is worse, to refuse it, such as 0.95. Too few samples then refuse it too. "
        "Unset: the two values decide.",
    )
    name: str = setting("", "The model's folder under `models/`. Unset: the recipe's name.")
    copy_to: str = setting("", "An `s3://` folder that gets a copy of each published version.")
    secret: str = setting("", "Kubernetes: the data connection's secret for `copy_to`. Unset: `data.secret`.")

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not re.fullmatch(r"([A-Za-z0-9][\w.-]{0,99})?", name, re.ASCII):
            raise ValueError("should hold only letters, digits, dots, dashes and underscores")
        return name

    @field_validator("confidence")
    @classmethod
    def _is_a_share(cls, confidence: float | None) -> float | None:
        if confidence is not None and not 0.5 <= confidence <= 0.999:
            raise ValueError("should be from 0.5 to 0.999, such as 0.95 for 95%")
        return confidence

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if not (self.metric or self.require) and self.model_dump(exclude_defaults=True):
            raise ValueError("name the metric to judge by in gate.metric, such as accuracy")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so no model could pass")
        if self.copy_to and not self.copy_to.startswith("s3://"):
            raise ValueError("copy_to should start with s3://")
        return self

    @property
    def requirements(self) -> list[Requirement]:
        found = filter(None, map(_CONDITION.fullmatch, self.require))
        return [Requirement(match[0], match[1], match[2], float(match[3])) for match in found]

    @property
    def higher_is_better(self) -> bool | None:
        if self.better != "auto":
            return self.better == "higher"
        if _LOWER.search(self.metric) or _HIGHER.search(self.metric):
            return not _LOWER.search(self.metric)
        floors = {wanted.operator[0] == ">" for wanted in self.requirements if wanted.metric == self.metric}
        floors |= {is_floor for is_floor, bound in ((True, self.min), (False, self.max)) if bound is not None}
        return floors.pop() if len(floors) == 1 else None
