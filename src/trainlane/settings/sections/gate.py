"""What a model must reach to be published, and where it goes."""

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from trainlane.settings.fields import Section, setting

_LOWER = re.compile(r"loss|perplexity|error|(^|_)(ppl|r?mse|mae|[wc]er)($|_)", re.IGNORECASE)
_HIGHER = re.compile(r"accuracy|precision|recall|bleu|rouge|(^|_)(acc|f1|auc|iou)($|_)", re.IGNORECASE)


class Gate(Section):
    metric: str = setting("", "The metric to judge by, such as `accuracy` or `perplexity`. Unset: publish nothing.")
    min: float | None = setting(None, "Refuse a model whose metric is lower.")
    max: float | None = setting(None, "Refuse a model whose metric is higher.")
    no_worse: bool = setting(True, "Refuse a model that is worse than the current one on this run's evaluation data.")
    better: Literal["auto", "higher", "lower"] = setting(
        "auto", "Which way the metric improves. `auto` goes by its name, or else by the one bound that is set."
    )
    tolerance: float = setting(0.0, "How much worse than the current model still counts as no worse.", ge=0)
    name: str = setting("", "The model's folder under `models/`. Unset: the recipe's name.")
    copy_to: str = setting("", "An `s3://` folder that gets a copy of each published version.")
    secret: str = setting("", "Kubernetes: the data connection's secret for `copy_to`. Unset: `data.secret`.")

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not re.fullmatch(r"([A-Za-z0-9][\w.-]{0,99})?", name, re.ASCII):
            raise ValueError("should hold only letters, digits, dots, dashes and underscores")
        return name

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if not self.metric and self.model_dump(exclude_defaults=True):
            raise ValueError("name the metric to judge by in gate.metric, such as accuracy")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so no model could pass")
        if self.copy_to and not self.copy_to.startswith("s3://"):
            raise ValueError("copy_to should start with s3://")
        return self

    @property
    def higher_is_better(self) -> bool | None:
        if self.better != "auto":
            return self.better == "higher"
        if _LOWER.search(self.metric) or _HIGHER.search(self.metric):
            return not _LOWER.search(self.metric)
        return None if (self.min is None) == (self.max is None) else self.max is None
