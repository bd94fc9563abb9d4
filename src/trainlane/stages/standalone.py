"""Prepare, train, evaluate and publish as single tasks, for other people's pipelines.

Each artifact is a folder. One of ours has a record that leads back to the workspace; any other dataset is raw data.
"""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainlane import console
from trainlane.data.shards.format import MANIFEST
from trainlane.data.sources import credentials
from trainlane.data.sources.local import content_digest
from trainlane.errors import InputError
from trainlane.launch.kubernetes import here
from trainlane.settings import Settings, dump, load
from trainlane.settings.load import find_recipe
from trainlane.settings.schema import FILES
from trainlane.settings.sections.gate import Gate
from trainlane.settings.text import split_overrides
from trainlane.stages import download, evaluate, evaluation_folder, gate, plan, promote, results, shard, stored
from trainlane.stages import train as training
from trainlane.stages.finding import find_model
from trainlane.stages.locate import locate
from trainlane.stages.pointers import Artifact, DatasetPointer, Downloads, ModelPointer
from trainlane.stages.step import reporting, step
from trainlane.workspace import Workspace
from trainlane.workspace.files import exclusive, key_of, staged
from trainlane.workspace.records import Record, Result

_PREPARED, _TRAINED = "trainlane-dataset.json", "trainlane-model.json"
_HANDOVER = ("gate", "registry")


class Prepared(Record):
    settings: dict[str, Any]
    downloads: Downloads
    data: DatasetPointer


class Trained(Record):
    run: str
    settings: dict[str, Any]  # with the gate, which only `publish` applies
    data: DatasetPointer
    model: ModelPointer
    files: dict[str, str]


def _imported(source: Artifact, workspace: Workspace) -> str:
    """KFP's copy goes with the pod, and later tasks need the data too."""
    path = Path(source.path)
    if not path.exists():
        raise InputError(f"The dataset artifact has no file or folder at {path}. Have its task write to its `path`.")
    target = workspace.root / "inputs" / content_digest(path, workspace)[:20]
    with exclusive(target, "copying the same data"):
        if not target.exists():
            with staged(target) as folder:
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    return workspace.portable(next(target.iterdir()))


def _settings(recipe: str, overrides: Sequence[str], workspace: Workspace) -> Settings:
    if not recipe:
        raise InputError("No recipe is given. Name one, or give a dataset that the prepare component made.")
    file = find_recipe(recipe, [workspace.root])
    settings = load(recipe, overrides, folders=[workspace.root])
    credentials.refuse_secrets(settings)
    return gate.settled(locate(settings, workspace, [workspace.root, *([file.parent] if file else [])]), file)


def _prepare(recipe: str, overrides: str, source: Artifact | None, workspace: Workspace) -> Prepared:
    given = [f"data.source={_imported(source, workspace)}"] if source else []
    settings = _settings(recipe, [*split_overrides(overrides), *given], workspace)
    if settings.kind == FILES:
        raise InputError(
            "This recipe's script reads its own data, so there is nothing to prepare. Use the whole pipeline."
        )
    with download.secrets_of(settings, settings.model.secret):  # which pins the model for all that train on this
        settings = settings.spec.preparation.check_model(settings, workspace)
    fetched = download.fetch_all(settings, workspace)
    data = shard.pointer_to(shard.make_dataset(settings, workspace, fetched), workspace)
    return Prepared(settings=settings.model_dump(mode="json"), downloads=fetched, data=data)


def _save(record: Record, artifact: Artifact, **metadata: Any) -> Path:
    (folder := Path(artifact.path)).mkdir(parents=True, exist_ok=True)
    record.save(folder / (_TRAINED if isinstance(record, Trained) else _PREPARED))
    artifact.metadata.update(metadata)
    return folder


def prepare(recipe: str, overrides: str, source: Artifact | None, dataset: Artifact) -> None:
    with reporting("prepare"):
        workspace = Workspace.of_step()
        prepared = _prepare(recipe, overrides, source, workspace)
        folder = _save(prepared, dataset, **prepared.data.model_dump())
        shutil.copyfile(workspace.root / prepared.data.path / MANIFEST, folder / MANIFEST)


def _for_training(
    recipe: str, overrides: str, dataset: Artifact | None, workspace: Workspace
) -> tuple[Prepared, Settings]:
    prepared = Prepared.find(Path(dataset.path, _PREPARED)) if dataset else None
    if prepared is None:
        prepared = _prepare(recipe, overrides, dataset, workspace)
        return prepared, Settings.model_validate(prepared.settings)
    if recipe:
        raise InputError("A prepared dataset brings its recipe. Remove this one, and give what differs as overrides.")
    before = Settings.model_validate(prepared.settings)
    settings = _settings(dump(before), list(split_overrides(overrides)), workspace)
    old, new = (
        {**one.dataset_options(), "source": one.data.sources, "mix": one.data.mix, "eval_source": one.data.eval_source}
        for one in (before, settings)
    )
    if changed := [f"data.{name}" for name in old | new if old.get(name) != new.get(name)]:
        raise InputError(f"{console.some(changed)} would change the dataset. Give that to the prepare component.")
    return prepared, settings


def _without_gate(settings: Settings) -> Settings:
    plain = Settings()
    return settings.replace(mlflow={"register": False}).model_copy(
        update={name: getattr(plain, name) for name in _HANDOVER}
    )


def train(
    recipe: str, overrides: str, name: str, dataset: Artifact | None, model: Artifact, report: Artifact, *, copy: bool
) -> evaluate.Scores:
    with reporting("plan"):
        workspace = Workspace.of_step()
        prepared, settings = _for_training(recipe, overrides, dataset, workspace)
        ungated = _without_gate(settings)
        work = ungated.model_dump(mode="json", exclude={"cluster", "network", "monitor"}, exclude_defaults=True)
        name = name or f"run-{key_of(work, settings.cluster.world_size, prepared.data.digest)[:12]}"
        ticket = plan.plan_run(workspace, dump(ungated), "", name, {}).as_parameter()
    with step("download", ticket) as current:
        # The data is not fetched again: a source that has grown since would give each run of a sweep another.
        fetched = download.with_model(prepared.downloads, current.settings, workspace).as_parameter()
    data = shard.shard(ticket, fetched)
    trained = training.train(ticket, fetched, data)
    scores = evaluate.evaluate(ticket, data, trained, report)
    promote.promote(ticket, data, trained)
    with reporting("output"):
        run = current.run
        files = stored.exported_files(run)
        record = Trained(run=run.name, settings=settings.model_dump(mode="json"), data=data, model=trained, files=files)
        folder = _save(record, model, run=run.name, path=trained.path, **scores.scalars)
        for file in files if copy else ():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run.model / file, folder / file)
    return scores


def _trained(model: Artifact, workspace: Workspace) -> Trained:
    if (record := Trained.find(Path(model.path, _TRAINED))) is None:
        raise InputError("The model artifact is not from Trainlane's train component, so nothing says how to score it.")
    run = workspace.run(record.run)
    if not run.plan.exists() or stored.recorded_files(run) != record.files:
        raise InputError(f"The run {record.run} no longer has this artifact's model. Check that the PVC is the same.")
    return record


def score(model: Artifact, overrides: str, dataset: Artifact | None, report: Artifact) -> evaluate.Scores:
    with reporting("evaluate"):
        workspace, given = Workspace.of_step(), []
        record = _trained(model, workspace)
        found = find_model(f"runs/{record.run}", workspace.root)
        if here.is_step():  # on nodes like those of training, and not in this small pod
            given.append(f"cluster.launcher={found.settings['cluster']['launcher']}")
        if dataset and (prepared := Prepared.find(Path(dataset.path, _PREPARED))) is None:
            given.append(f"data.source={workspace.root / _imported(dataset, workspace)}")
        elif dataset and prepared and prepared.data.digest != record.data.digest:
            data = Settings.model_validate(prepared.settings).data
            if not (source := data.eval_source or data.source):
                raise InputError("A mix is scored only by the models that were trained on it. Give one source.")
            given.append(f"data.source={source}")
        evaluation = evaluation_folder.planned(found, [*given, *split_overrides(overrides)], workspace)
        result = evaluation_folder.scored(evaluation)
        results.attach_report(evaluation.run, report)
        return evaluate.scores(result.evaluation)


def _best(records: list[Trained], rule: Gate, workspace: Workspace) -> Trained:
    if len({record.data.digest for record in records}) > 1:
        raise InputError("These models were evaluated on different datasets, so their metrics cannot be compared.")
    if rule.higher_is_better is None:
        raise InputError(f"Is a higher or a lower {rule.metric} better? Set gate.better to higher or lower.")
    ranked = []
    for record in records:
        verdict = gate.by_bounds(rule, Result.load(workspace.run(record.run).result).evaluation)
        value = -math.inf if verdict.value is None else verdict.value * (1 if rule.higher_is_better else -1)
        ranked.append((verdict.passed, value))
        console.note(
            f"{record.run}: {rule.metric} {verdict.value}" if verdict.passed else f"{record.run}: {verdict.reason}"
        )
    return records[ranked.index(max(ranked))]


def publish(models: Sequence[Artifact], overrides: str) -> str:
    """Gives the published version's folder, in the workspace."""
    with reporting("plan"):
        workspace, items = Workspace.of_step(), list(split_overrides(overrides))
        if other := [item for item in items if item.partition(".")[0] not in (*_HANDOVER, "mlflow")]:
            raise InputError(f"{other[0]} does not apply to publishing, which takes gate, registry and mlflow.")
        if not (records := sorted((_trained(model, workspace) for model in models), key=lambda record: record.run)):
            raise InputError("There is no model to choose from.")

        def gated(record: Trained) -> Settings:
            return gate.settled(load(dump(Settings.model_validate(record.settings)), items), None)

        if not (rule := gated(records[0]).gate).metric:
            raise InputError("Nothing says which model is best. Set gate.metric in the recipe or the overrides.")
        best = _best(records, rule, workspace)
        ticket = plan.plan_run(workspace, dump(gated(best)), "", best.run, {}).as_parameter()
    evaluate.evaluate(ticket, best.data, best.model)
    promote.promote(ticket, best.data, best.model)
    verdict = Result.load(workspace.run(best.run).result).gate
    return str(verdict and verdict.published)
