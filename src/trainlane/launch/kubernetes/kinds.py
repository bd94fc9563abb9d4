"""The kinds of job that there are, and which of them a cluster offers."""

from trainlane.errors import TrainlaneError
from trainlane.launch.follow import retry
from trainlane.launch.kubernetes.api import Api
from trainlane.launch.kubernetes.launcher import Kind, KubernetesLauncher
from trainlane.launch.kubernetes.pytorchjob import PyTorchJob
from trainlane.launch.kubernetes.trainjob import TrainJob

_KINDS: dict[str, type[Kind]] = {"pytorchjob": PyTorchJob, "trainjob": TrainJob}  # in order of preference


def launcher(name: str, namespace: str) -> KubernetesLauncher:
    return KubernetesLauncher(_KINDS[name](), namespace)


def offered() -> str:
    """The launcher that `auto` stands for on this cluster."""
    api = Api()
    if name := retry(lambda: next((name for name, kind in _KINDS.items() if _serves(api, kind())), ""), 60):
        return name
    raise TrainlaneError(
        f"This cluster has no PyTorchJob and no TrainJob. Install {PyTorchJob.operator}, or {TrainJob.operator}."
    )


def _serves(api: Api, kind: Kind) -> bool:
    """The group alone proves nothing: notebooks share PyTorchJob's."""
    return any(item["name"] == kind.plural for item in (api.find(f"/apis/{kind.version}") or {}).get("resources", []))
