"""Where the nodes run, and what they are given. What a launcher has no use for, it leaves aside."""

import posixpath
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from trainlane.settings.fields import Document, Names, Section, Size, setting


def _pvc_by_name(value: Any) -> Any:
    return {"persistentVolumeClaim": {"claimName": str(value)}} if isinstance(value, str) else value


def _cores(value: Any) -> Any:
    return int(value[:-1]) / 1000 if isinstance(value, str) and re.fullmatch(r"\d+m", value) else value


class Cluster(Section):
    launcher: Literal["auto", "local", "pytorchjob", "trainjob", "slurm"] = setting(
        "auto", "What starts the nodes. In a pipeline's pod `auto` is PyTorchJob, else TrainJob; elsewhere, `local`."
    )
    nodes: int = setting(1, "Nodes to train on.", ge=1, le=4096, old="NNODES")
    min_nodes: int | None = setting(
        None, "Kubernetes: [go on with as few as these](resume.md#fewer-nodes) while the others cannot be had.", ge=1
    )
    procs_per_node: int | None = setting(
        None,
        "Processes on each node, one for each GPU. Unset: this machine's GPUs, else 1.",
        ge=1,
        le=256,
        old="NPROC_PER_NODE",
    )
    accelerator: Literal["auto", "cpu", "nvidia", "amd"] = setting(
        "auto",
        "`auto` takes this machine's GPUs when there is one for each process. On a cluster it is `cpu`.",
        old="--backend BACKEND",
    )
    cpus: Annotated[float | None, BeforeValidator(_cores)] = setting(
        None, "Cores for each node. Unset: 2 for each process, or 4 for each GPU.", gt=0
    )
    memory: Size | None = setting(
        None,
        "Memory for each node. Unset: 4Gi for each process or 16Gi for each GPU, "
        "or [more if the run needs it](fitting.md#host-memory).",
        ge=1 << 20,
    )
    gpu_memory: Size | None = setting(
        None, "Memory of one GPU. With it, a run that [cannot fit](fitting.md) is refused at once.", ge=1 << 20
    )
    image: str = setting("", "The container image. Unset: that of the pipeline's step.")
    env: dict[str, str] = setting(
        {}, "Environment variables for the nodes. [Secrets](secrets.md) among them are not stored."
    )
    max_restarts: int = setting(
        3, "Restarts after a crash, a lost node or a hang, since the last new checkpoint.", ge=0
    )
    start_seconds: int = setting(1800, "The time that nodes have to start, not counting a queue.", ge=1)
    grace_seconds: int = setting(120, "The time that nodes have to save after a stop signal.", ge=1)
    lease_seconds: int = setting(120, "Nodes save and stop when nobody has followed them this long.", ge=5)
    hang_seconds: int | None = setting(
        None,
        "Restart when a step takes this long. Starting and saving get at least as much. Unset: learnt from the pace.",
        ge=1,
    )

    namespace: str = setting("", "Kubernetes: the job's namespace. Unset: this pod's, or the current context's.")
    volume: str = setting("", "Kubernetes: the PVC that holds the workspace. Unset: the one that this pod has it on.")
    volume_path: str = setting("", "Kubernetes: the workspace's folder within that PVC.")
    access_mode: Literal["auto", "ReadWriteMany", "ReadWriteOnce"] = setting(
        "auto",
        "Kubernetes: that of the PVC, which `auto` asks. [ReadWriteOnce](openshift-ai.md#readwriteonce) has one node.",
    )
    mount_path: str = setting(
        "/workspace", "Kubernetes: where the nodes see the workspace. It hides what the image has there."
    )
    shm: Size | None = setting(None, "Kubernetes: the size of /dev/shm. Unset: 2Gi for each process.", ge=1 << 20)
    resources: dict[str, str] = setting({}, "Kubernetes: further resources for each node. A 0 takes one of ours away.")
    queue: str = setting("", "Kubernetes: the Kueue queue.")
    priority_class: str = setting("", "Kubernetes: the pods' priority class.")
    node_selector: dict[str, str] = setting({}, "Kubernetes: labels that a machine must have.")
    tolerations: list[Document] = setting([], "Kubernetes: tolerations, as in a pod.")
    affinity: Document = setting({}, "Kubernetes: affinity, as in a pod.")
    labels: dict[str, str] = setting({}, "Kubernetes: labels for the job and its pods.")
    annotations: dict[str, str] = setting({}, "Kubernetes: annotations for the job and its pods.")
    service_account: str = setting("", "Kubernetes: the pods' service account. They need no permission.")
    pull_secrets: Names = setting([], "Kubernetes: secrets for pulling the image. Unset: those of this pod.")
    secrets: Names = setting([], "Kubernetes: secrets whose keys become the nodes' environment variables.")
    volumes: dict[str, Annotated[Document, BeforeValidator(_pvc_by_name)]] = setting(
        {},
        "Kubernetes: for each mount path, a PVC's name or a volume's source, with a mount's options such as `subPath`. "
        "Those with the same `name` are one volume.",
    )
    pod_patch: Document = setting(
        {},
        "Kubernetes: merged into the pod template last. Lists merge by name or mount path; `null` removes a key.",
    )
    deadline_seconds: int = setting(14 * 86400, "Kubernetes: a job is ended after this long, whatever happens.", ge=1)
    runtime: str = setting(
        "", "TrainJob: its runtime. Unset: the namespace's `trainlane` if there is one, else `torch-distributed`."
    )
    autoscaling: bool = setting(False, "Kubernetes: wait for a new machine when none is large enough.")

    @field_validator("env")
    @classmethod
    def _are_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
                raise ValueError(f"'{name}' cannot name a variable")
        return env

    @field_validator("volumes")
    @classmethod
    def _absolute(cls, volumes: dict[str, Any]) -> dict[str, Any]:
        if relative := [path for path in volumes if not path.startswith("/")]:
            raise ValueError(f"'{relative[0]}' should be the path to mount at, such as /mnt/data")
        return volumes

    @field_validator("mount_path")
    @classmethod
    def _is_free(cls, path: str) -> str:
        path = posixpath.normpath(path)
        if not path.startswith("/") or path in ("/", "/tmp", "/dev/shm"):
            raise ValueError("should be an absolute path that the nodes need for nothing else, such as /mnt/work")
        return path

    @property
    def on_kubernetes(self) -> bool:
        return self.launcher in ("pytorchjob", "trainjob")

    @property
    def may_run_in_pods(self) -> bool:
        return self.on_kubernetes or self.launcher == "auto"

    @property
    def has_own_files(self) -> bool:
        """Whether the nodes may see files that this process does not."""
        # A submitted recipe names no image, and its steps have only the workspace, at the usual place.
        is_unlike = bool(self.image or self.volumes) or self.mount_path != Cluster.model_fields["mount_path"].default
        return self.launcher == "slurm" or (is_unlike and self.may_run_in_pods)

    @property
    def processes(self) -> int:
        return self.procs_per_node or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes

    @property
    def has_gpus(self) -> bool:
        return self.accelerator in ("nvidia", "amd")

    @property
    def node_cpus(self) -> float:
        return self.cpus or self.processes * (4 if self.has_gpus else 2)

    @property
    def default_memory(self) -> int:
        return self.processes * (16 if self.has_gpus else 4) << 30

    @property
    def node_memory(self) -> int:
        return self.memory or self.default_memory
