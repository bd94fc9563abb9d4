"""Before DPO: the model as for fine-tuning, and a dataset of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainlane.data.sources import Source
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.evaluation import Eval
from trainlane.tasks.causal_lm import preparation as fine_tuning
from trainlane.tasks.causal_lm.preparation import check_model as check_model
from trainlane.tasks.causal_lm.preparation import download_model as download_model
from trainlane.tasks.dpo.pairs import Pairs
from trainlane.workspace import Workspace
from trainlane.workspace.files import key_of

_REVISION = 1  # raise it when the same input starts to give other shards


def _refuse_what_does_not_apply(settings: Settings) -> None:
    model, data = settings.model, settings.data
    reasons = {
        "data.text_field and data.response_field do not": (
            data.text_field or data.response_field,
            "a row's answers are its fields chosen and rejected",
        ),
        "The eval settings do not": (settings.eval != Eval(), "pairs have no single right answer to score against"),
        "model.router_aux_loss_coef does not": (model.router_aux_loss_coef, "its loss has no load-balancing term"),
        "model.new_tokens does not": (
            model.new_tokens and not model.adapter,
            "the reference must know them. Teach them with task=causal-lm, and name that run in model.adapter",
        ),
    }
    for what, (is_set, reason) in reasons.items():
        if is_set:
            raise InputError(f"{what} apply to task=dpo: {reason}.")


def locate(settings: Settings, workspace: Workspace, folders: Sequence[Path]) -> Settings:
    _refuse_what_does_not_apply(settings)
    return fine_tuning.locate(settings, workspace, folders)


@dataclass(frozen=True)
class _PairWriter(fine_tuning.TextWriter):
    def key(self) -> str:
        return key_of(super().key(), "pairs", _REVISION)

    def earlier_keys(self) -> list[str]:
        return []


def dataset(
    source: Source,
    model: Path,
    settings: Settings,
    workspace: Workspace,
    eval_source: Source | None = None,
    *,
    evaluation_only: bool = False,
) -> _PairWriter:
    _refuse_what_does_not_apply(settings)  # `trainlane evaluate` locates nothing
    return _PairWriter(source, settings.replace(data={"packing": False}), model, eval_source, evaluation_only, Pairs)
