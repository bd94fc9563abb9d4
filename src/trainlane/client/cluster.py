"""Files for a cluster. Nothing here contacts one."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from trainlane.client.display import shown_on_stderr
from trainlane.client.request import Overrides, Recipe, explained, override_items, settings_of
from trainlane.data.sources import SYNTHETIC, credentials
from trainlane.errors import InputError
from trainlane.launch import sriov as networks
from trainlane.launch.base import for_cluster, job_for
from trainlane.launch.kubernetes import claims
from trainlane.launch.kubernetes import setup as namespace_setup
from trainlane.launch.kubernetes.api import as_yaml
from trainlane.launch.registry import launcher_for
from trainlane.settings import Settings
from trainlane.settings.load import as_parameter, find_recipe
from trainlane.stages import gate, plan, sizing
from trainlane.workspace import Workspace
from trainlane.workspace.layout import DEFAULT_IMAGE, DEFAULT_VOLUME, MOUNT


def _manifest(settings: Settings, workspace: Workspace, name: str) -> str:
    cluster = settings.cluster
    if cluster.may_run_in_pods:
        known = {"image": cluster.image or DEFAULT_IMAGE, "volume": cluster.volume or DEFAULT_VOLUME}
        launcher = cluster.launcher if cluster.on_kubernetes else "pytorchjob"
        settings = for_cluster(settings.replace(cluster={"launcher": launcher, **known}), quiet=True)
    return launcher_for(settings).render(job_for(workspace.run(name).attempt("train-1"), settings))


def render(recipe: Recipe, overrides: Overrides = (), *, workspace: str | Path = "workspace", name: str = "") -> str:
    """Render the training job as its launcher would send it. Nothing is contacted.

    The launcher `auto` is taken to mean a pipeline on a cluster.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        workspace: The folder for downloads, datasets, runs and published models.
        name: The run's name.

    Returns:
        A manifest, a batch script or local commands.

    Raises:
        InputError: A setting or an input is wrong.
    """
    settings = settings_of(recipe, overrides)
    if settings.cluster.launcher == "auto":
        settings = settings.replace(cluster={"launcher": "pytorchjob"})
    settings, _ = credentials.separate(settings)
    space, file = Workspace.at(workspace), find_recipe(str(recipe))
    folders = [Path.cwd(), *([file.parent] if file else []), space.root]
    with shown_on_stderr():
        memory = sizing.sized(for_cluster(settings, quiet=True), space, folders, may_fetch=False).cluster.memory
    return _manifest(settings.replace(cluster={"memory": memory}), space, plan.run_name(name, file))


def for_pipeline(recipe: Recipe, overrides: Overrides, image: str, volume: str) -> Settings:
    """Settings that are to travel to a pipeline server, checked as far as that is possible from here."""
    given = [f"cluster.{key}={value}" for key, value in (("image", image), ("volume", volume)) if value]
    settings = settings_of(recipe, [*override_items(overrides), *given])
    credentials.refuse_secrets(settings)
    settings = gate.settled(settings, find_recipe(str(recipe)))
    cluster, data = settings.cluster, settings.data
    if not cluster.image:
        raise InputError("No image is named. Build one with `make image`, push it, and give it as --image.")
    if "." in cluster.volume or len(cluster.volume) > 63:  # KFP names the pod's volume after it
        raise InputError(f"KFP cannot mount the PVC {cluster.volume}. Use a name of up to 63 characters and no dot.")
    if cluster.volume_path:
        raise InputError("cluster.volume_path does not apply to a pipeline, whose workspace is the whole PVC.")
    if not data.sources and not settings.train.script:
        raise InputError("data.source is not set. Give a URL, or a path in the PVC.")
    for key, path in (
        *(("data.mix" if data.mix else "data.source", one) for one in data.sources),
        ("data.eval_source", data.eval_source),
    ):
        if path != SYNTHETIC and path.startswith(("/", "~")) and not Path(path).is_relative_to(MOUNT):
            with contextlib.suppress(OSError):
                if Path(path).expanduser().exists():  # else it may well be a folder of the image
                    raise InputError(f"{key} is {path}, which the steps cannot see. Give a URL, or a path in the PVC.")
    settings = settings.replace(cluster={"volume": cluster.volume or DEFAULT_VOLUME})
    claims.refuse_more_nodes(settings)
    _manifest(settings, Workspace(Path(MOUNT)), "check")
    return settings


def recipe_text(settings: Settings) -> str:
    """The recipe as a parameter. The steps find the image and the PVC in their own pods."""
    text = as_parameter(settings.replace(cluster={"image": "", "volume": ""}))
    if (size := len(text.encode())) > 9000:
        raise InputError(
            f"The settings take {size:,} bytes, and a run's parameters may total 10,000. "
            "Keep the recipe in the PVC, and give its path to `kfp run submit` as recipe=PATH."
        )
    return text


def write_pipeline(settings: Settings, output: Path, name: str = "") -> None:
    from trainlane.pipelines import train  # kfp takes a second to import

    cluster = settings.cluster
    beside = cluster if cluster.access_mode == claims.ONCE else None
    train.write(output, train.build(recipe_text(settings), cluster.image, cluster.volume, name, beside))


@explained()
def compile(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    image: str = "",
    volume: str = "",
    output: str | Path = "pipeline.yaml",
) -> Path:
    """Write a pipeline that needs no arguments, and that older servers accept.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        image: The Trainlane image. By default `cluster.image`.
        volume: The PVC that holds the workspace. By default `cluster.volume`, else `trainlane`.
        output: The `.yaml` file to write.

    Returns:
        That file.

    Raises:
        InputError: A setting is wrong or holds a secret, or no image is named.
    """
    path = Path(output)
    if path.suffix not in (".yaml", ".yml") or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a .yaml file in a folder that exists.")
    if (file := find_recipe(str(recipe))) and path.exists() and path.samefile(file):
        raise InputError(f"{path} is the recipe. Name another file for the pipeline.")
    write_pipeline(for_pipeline(recipe, overrides, image, volume), path)
    return path


def setup(
    *,
    namespace: str = "",
    volume: str = DEFAULT_VOLUME,
    size: str = "200Gi",
    storage_class: str = "",
    service_accounts: Sequence[str] = (),
    secrets: Sequence[str] = (),
    trainjob: bool = False,
    sriov: Sequence[str] = (),
    sriov_namespace: str = networks.OPERATOR_NAMESPACE,
    sriov_functions: int = 8,
    mtu: int = 9000,
    shell_image: str = "busybox",
    image: str = "",
    access_mode: str = "ReadWriteMany",
) -> str:
    """Render what a namespace needs: the PVC, a Job that prepares it, a Role and its binding. Nothing is contacted.

    Args:
        namespace: By default, that of `kubectl apply`.
        volume: The PVC's name.
        size: The PVC's size.
        storage_class: A class that offers the access mode.
        service_accounts: Those that run the steps. By default a new one, `trainlane`.
        secrets: The secrets that the steps may read.
        trainjob: Whether to add a TrainingRuntime, for Kubeflow Trainer.
        sriov: Ports to add a node policy and a network for, each as `PORT=SUBNET[,vlan=N]`.
        sriov_namespace: The SR-IOV operator's namespace.
        sriov_functions: Virtual functions for each port.
        mtu: The ports' MTU.
        shell_image: For the Job that makes a new PVC writable: any image that has `sh` and runs as root.
        image: The Trainlane image, for the pods through which `pvc://` paths work. It is noted on the PVC.
        access_mode: `ReadWriteMany`, or `ReadWriteOnce`, which allows only one node.

    Returns:
        YAML for `kubectl apply`.

    Raises:
        InputError: A name, a size or a port is not valid.
    """
    objects = namespace_setup.objects(
        namespace=namespace,
        volume=volume,
        size=size,
        storage_class=storage_class,
        accounts=service_accounts,
        secrets=secrets,
        runtime=trainjob,
        shell_image=shell_image,
        image=image,
        access_mode=access_mode,
    )
    parts = [as_yaml(*objects)]
    if sriov:
        sizes = {"functions": sriov_functions, "mtu": mtu}
        parts.append(networks.render(sriov, namespace=namespace, operator_namespace=sriov_namespace, **sizes))
    return "".join(parts)
