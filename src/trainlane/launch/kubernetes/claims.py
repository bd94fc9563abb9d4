"""What a PVC allows, and what `setup` has noted on it."""

import contextlib

from trainlane.errors import InputError
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes.api import Api, Object, Refused
from trainlane.settings import Settings

IMAGE, ACCOUNT = "trainlane/image", "trainlane/service-account"
ONCE, MANY = "ReadWriteOnce", "ReadWriteMany"


def _modes(claim: Object) -> list[str]:
    return list(claim.get("status", {}).get("accessModes") or claim["spec"]["accessModes"])


def is_shared(claim: Object) -> bool:
    return MANY in _modes(claim)


def machine(api: Api, claim: str) -> str:
    """The one that has it mounted, if any."""
    for pod in retry(lambda: api.items("pods", fieldSelector="status.phase=Running"), 30):
        if any(
            volume.get("persistentVolumeClaim", {}).get("claimName") == claim
            for volume in pod["spec"].get("volumes", [])
        ):
            return str(pod["spec"]["nodeName"])
    return ""


def refuse_more_nodes(settings: Settings) -> None:
    cluster = settings.cluster
    if cluster.access_mode == ONCE and cluster.nodes > 1:
        raise InputError(
            f"The PVC {cluster.volume} is {ONCE}, so it cannot be mounted by cluster.nodes={cluster.nodes}.",
            f"Set cluster.nodes=1 and raise cluster.procs_per_node, or keep the workspace on a {MANY} PVC. "
            f"Where all pods run on one machine anyway, set cluster.access_mode={MANY}.",
        )


def settled(settings: Settings) -> Settings:
    """A PVC that we may not read is taken to be shared."""
    cluster, claim = settings.cluster, None
    if cluster.access_mode == "auto":
        api = Api(cluster.namespace)
        with contextlib.suppress(Refused):
            claim = retry(lambda: api.find(api.path("v1", "persistentvolumeclaims", cluster.volume)), 60)
    if claim and not is_shared(claim):
        if ONCE not in _modes(claim):
            raise InputError(
                f"The PVC {cluster.volume} is {_modes(claim)[0]}, and a step and its nodes must both write to it. "
                f"Use a {MANY} or a {ONCE} PVC."
            )
        settings = settings.replace(cluster={"access_mode": ONCE})
    refuse_more_nodes(settings)
    return settings
