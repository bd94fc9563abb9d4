"""From a published model to a server that is known to answer as it does."""

from pathlib import Path

from trainlane import console
from trainlane.client.display import shown_on_stderr
from trainlane.client.remotely import also_on_pvc
from trainlane.client.request import Overrides, explained, override_items
from trainlane.data.sources import credentials
from trainlane.errors import InputError
from trainlane.evaluation.endpoints import Verification
from trainlane.launch.kubernetes.api import as_yaml
from trainlane.publishing import entries, inference_service
from trainlane.remote import address
from trainlane.settings import Settings, load
from trainlane.settings.load import flat_overrides
from trainlane.stages import stored
from trainlane.stages.finding import find_model
from trainlane.stages.trained_model import TrainedModel
from trainlane.tasks.ask import ask
from trainlane.workspace.layout import DEFAULT_VOLUME
from trainlane.workspace.models import ModelFolder

_OTHER_VERSIONS = 3  # that `verify` tries: the latest


def _published(model: TrainedModel) -> ModelFolder | None:
    folder = model.folder.parent
    return ModelFolder(model.workspace, folder.name) if folder.parent == model.workspace.models else None


def _for_serving(trained: Settings, items: list[str]) -> Settings:
    """Of the run's cluster settings, only where its files are, and the make of its GPUs, hold for a server."""
    for key, _ in flat_overrides(items):
        section, _, name = key.partition(".")
        if section != "cluster" or name.partition(".")[0] not in inference_service.KEYS:
            keys = ", ".join(inference_service.KEYS)
            raise InputError(f"{key} does not apply to `trainlane deploy`. It takes these of cluster: {keys}.")
    kept = ["volume", "volume_path", "namespace"]
    if trained.spec.has_base_model and trained.cluster.has_gpus:
        kept += ["accelerator", "node_selector", "tolerations"]
    inherited = {f"cluster.{name}": getattr(trained.cluster, name) for name in kept} | address.cluster_settings()
    settings = load("{model: {name: any}}", [*override_items(inherited), *items])
    credentials.refuse_secrets(settings)
    return settings


def _weights(*folders: Path) -> int:
    files = (
        file for folder in folders for pattern in ("*.safetensors", "1/model.onnx*") for file in folder.glob(pattern)
    )
    return sum(file.stat().st_size for file in files)


@also_on_pvc
@explained()
def deploy(model: str | Path, overrides: Overrides = (), *, workspace: str | Path = "workspace") -> str:
    """Render a KServe InferenceService for one version of a published model. Nothing is applied.

    Args:
        model: A published model: `NAME` for the version that is current now, or `NAME/VERSION`.
        overrides: `cluster` settings for the server's pod, such as `{"cluster.runtime": "kserve-ovms"}`.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        YAML for `kubectl apply`.

    Raises:
        InputError: The model is missing, damaged or not published, or no stock server takes it.
    """
    found = find_model(model, workspace)
    if (models := _published(found)) is None:
        raise InputError(
            f"{found.name} is not a published version, so its files may change under a server. "
            "Repeat its run with gate.metric, and name the model that `trainlane models` then lists."
        )
    trained, space = Settings.model_validate(found.settings), found.workspace
    form, base = entries.served(trained, found.folder), space.root / found.base_model
    if form.obstacle:
        raise InputError(f"{found.name} cannot be deployed, as {form.obstacle}.")
    if form.is_adapter:
        if not (base.is_dir() and base.is_relative_to(space.root)):
            raise InputError(f"The adapter's base model {base} is not in the workspace, so no server could mount it.")
        stored.check_base_model(space, base)
    with shown_on_stderr():
        settings = _for_serving(trained, override_items(overrides))
        folder, copy = entries.in_volume(settings, space, found.folder), entries.copy_of(trained, found.folder.name)
        if not settings.cluster.volume and copy and not form.is_adapter:
            folder = copy
        elif not settings.cluster.volume:
            settings = settings.replace(cluster={"volume": DEFAULT_VOLUME})
            for path in (found.folder, *([base] if form.is_adapter else [])):
                target = f"pvc://{DEFAULT_VOLUME}/{entries.in_volume(settings, space, path)}"
                console.note(f"the server needs a copy on the cluster: trainlane cp {path} {target}")
        if form.caveat:
            console.warn(form.caveat)
    weights = _weights(found.folder / form.subfolder, *([base] if form.is_adapter else []))
    name, base_path = inference_service.name_of(models.name), entries.in_volume(settings, space, base)
    return as_yaml(
        inference_service.manifest(name, found.folder.name, form, settings.cluster, folder, base_path, weights)
    )


@also_on_pvc
@explained()
def verify(model: str | Path, url: str, *, name: str = "", workspace: str | Path = "workspace") -> Verification:
    """Send some of a model's evaluated samples to a server, and compare its answers with the model's own.

    A bearer token is taken from `TRAINLANE_ENDPOINT_TOKEN`.

    Args:
        model: A run or a published model: `NAME`, `runs/NAME`, `models/NAME`, `NAME/VERSION`, or a folder.
        url: The server: an Open Inference one for an image model, and an OpenAI-compatible one for a language model.
        name: The model's name there. By default the one that `deploy` gives, or the only one that the server lists.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.

    Returns:
        The finding. A server that answers otherwise raises nothing.

    Raises:
        InputError: The model or its dataset is missing, the server is of another kind, or it refuses the token.
        TrainlaneError: The server cannot be reached, or fails.
    """
    if not url.startswith(("http://", "https://")):
        raise InputError(f"'{url}' should be the server's URL, with http:// or https://.")
    found = find_model(model, workspace)
    spec, space = Settings.model_validate(found.settings).spec, found.workspace
    if not spec.verifier:
        raise InputError(f"Your own code made {found.name}, so only that knows how it answers.")
    if found.manifest() is None:
        raise InputError(
            f"The samples that {found.name} was evaluated on are not in {space.root / found.dataset}. "
            "Give the workspace that it was trained in, or shard them again with `trainlane prepare` and its recipe."
        )
    others = {}
    if models := _published(found):
        versions = [version for version in models.versions() if version != found.folder.name][-_OTHER_VERSIONS:]
        others = {f"{models.name} {version}": str(models.path / version) for version in versions}
    usual = inference_service.name_of(found.settings["gate"]["name"] or found.name)
    dataset = str(space.root / found.dataset)
    return Verification(**ask(spec.verifier, str(found.folder), dataset, others, url, name, usual))
