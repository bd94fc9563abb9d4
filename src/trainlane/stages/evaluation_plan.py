"""What `trainlane evaluate` is to do, checked before anything is fetched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainlane import console
from trainlane.data.shards import store
from trainlane.data.shards.format import DAMAGED
from trainlane.data.shards.reader import check_sizes
from trainlane.data.sources import credentials, settle_path
from trainlane.errors import InputError
from trainlane.redaction import redact_url
from trainlane.settings import Settings
from trainlane.settings.evaluating import named_source, overrides_for_evaluation, settings_for_evaluation
from trainlane.stages import eval_settings, own_code
from trainlane.stages.locate import locate_mix
from trainlane.stages.trained_model import TrainedModel
from trainlane.workspace import Workspace


@dataclass(frozen=True)
class EvaluationPlan:
    model: TrainedModel
    settings: Settings
    variables: dict[str, str]  # what was secret in the settings
    dataset: store.Dataset | None  # the model's own, where that is to be scored and still there
    names_source: bool
    changes_data: bool
    code: dict[str, Path] | None  # the user's files from training. None where those in `train.code` are to be used


def _is_own_source(source: str, trained: Settings, home: Workspace, folders: Sequence[Path]) -> bool:
    own = [address for address in (*trained.data.sources, trained.data.eval_source) if address]
    found = next((path for folder in folders if (path := folder / Path(source).expanduser()).exists()), None)
    return any(found.resolve() == (home.root / address).resolve() if found else source == address for address in own)


def _own_dataset(model: TrainedModel) -> store.Dataset | None:
    path, manifest = model.workspace.root / model.dataset, model.manifest()
    if manifest is None or (path / DAMAGED).exists():
        return None
    check_sizes(path, manifest)
    return store.Dataset(path, manifest, reused=True)


def plan_evaluation(model: TrainedModel, overrides: Sequence[str], workspace: Workspace) -> EvaluationPlan:
    trained = Settings.model_validate(model.settings)
    if trained.train.script:
        raise InputError(
            f"{model.name} was trained by a script, and only that knows how to load and score its model. "
            "Have the script evaluate it, or write the model as a trainlane.api.Task."
        )
    given, here, home = overrides_for_evaluation(overrides), [Path.cwd(), workspace.root], [model.workspace.root]
    source = named_source(given)
    is_own_source = bool(source) and _is_own_source(redact_url(source), trained, model.workspace, here)
    settings, variables = credentials.separate(settings_for_evaluation(trained, overrides, is_own_source=is_own_source))
    changes_data = bool(source) or settings.replace(data={"decoder": trained.data.decoder}).data != trained.data
    dataset = None if changes_data else _own_dataset(model)

    if dataset is None:
        settings = locate_mix(settings, workspace, home)
        for name in ("source", "eval_source", "class_map"):
            folders = here if f"data.{name}" in given or (name == "source" and source) else home
            hint = "" if folders is here else f" {model.name} was trained on it. To score other data, set data.source."
            address = settle_path(f"data.{name}", getattr(settings.data, name), workspace, folders, hint)
            settings = settings.replace(data={name: address})
    settings = eval_settings.locate(settings, workspace, here if "eval.lm_eval" in given else home)

    code: dict[str, Path] | None = {}
    if given.keys() & {"train.code", "train.files"} or ("eval.metrics" in given and settings.eval.functions):
        settings = settings if "train.code" in given else settings.replace(train={"code": ""})
        settings, code = own_code.locate(settings, workspace, [*here, model.workspace.root / trained.train.code]), None
    elif settings.train.code and not (code := model.code()):
        settings, code = own_code.locate(settings, workspace, home), None
        console.warn(f"the code that {model.name} was trained with is gone; using what is in {settings.train.code} now")
    return EvaluationPlan(model, settings, variables, dataset, bool(source), changes_data, code)
