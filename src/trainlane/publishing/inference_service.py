"""A KServe InferenceService for one published version."""

import re
from typing import Any

from trainlane.launch.kubernetes.api import Object
from trainlane.launch.kubernetes.pod import GPUS
from trainlane.settings.sections.cluster import Cluster
from trainlane.tasks.spec import Served

KEYS = (
    *("volume", "volume_path", "namespace", "runtime", "image", "accelerator", "procs_per_node", "cpus", "memory"),
    *("resources", "env", "node_selector", "tolerations", "affinity", "labels", "annotations", "service_account"),
    "pull_secrets",
)
_MODEL, _ADAPTER = "/mnt/models", "/mnt/adapter"


def name_of(model: str) -> str:
    """KServe takes a DNS label that starts with a letter, and adds to it."""
    slug = re.sub(r"[^a-z0-9]+", "-", model.lower())
    return (slug if slug[:1].isalpha() else f"model-{slug.lstrip('-')}")[:40].strip("-")


def _given(**fields: Any) -> Object:
    return {key: value for key, value in fields.items() if value}


def _resources(cluster: Cluster, memory: int) -> Object:
    amounts = {"cpu": f"{cluster.node_cpus:g}", "memory": f"{-(-(cluster.memory or memory) // 2**20)}Mi"}
    if cluster.has_gpus:
        amounts[GPUS[cluster.accelerator]] = str(cluster.processes)
    amounts = {name: amount for name, amount in (amounts | cluster.resources).items() if amount != "0"}
    return {"requests": amounts, "limits": dict(amounts)}  # the runtime's own limits may be below these requests


def manifest(name: str, version: str, form: Served, cluster: Cluster, folder: str, base: str, weights: int) -> Object:
    """`folder` and `base` are paths in the PVC, or `folder` is a URI. `weights` are the bytes that a server loads."""
    folder, arguments, mounts = f"{folder}/{form.subfolder}".rstrip("/"), list(form.arguments), {}
    if form.is_adapter:
        # `storageUris` would mount the whole PVC. The runtime gives the service's name to the base model, and a
        # client that asks for that name would never meet the adapter.
        mounts = {_MODEL: base, _ADAPTER: folder}
        arguments += [f"--served-model-name={name}-base", "--enable-lora", f"--lora-modules={name}={_ADAPTER}"]
        arguments += [f"--tokenizer={_ADAPTER}", f"--generation-config={_ADAPTER}"]
    elif "triton" in cluster.runtime and "://" not in folder:  # it names a model by its folder
        mounts = {f"{_MODEL}/{name}": folder}
    is_onnx = form.format == "onnx"
    if not is_onnx and cluster.has_gpus and cluster.processes > 1:
        arguments.append(f"--tensor-parallel-size={cluster.processes}")
    model = _given(
        modelFormat={"name": "onnx", "version": "1"} if is_onnx else {"name": "vLLM"},
        protocolVersion="v2" if is_onnx else "",
        runtime=cluster.runtime,
        image=cluster.image,
        storageUri="" if mounts else folder if "://" in folder else f"pvc://{cluster.volume}/{folder}",
        args=arguments,
        env=[{"name": key, "value": value} for key, value in cluster.env.items()],
        resources=_resources(cluster, (2 if is_onnx else 8) * 2**30 + weights * (1 if cluster.has_gpus else 2)),
        volumeMounts=[
            {"name": "workspace", "mountPath": place, "subPath": path, "readOnly": True}
            for place, path in mounts.items()
        ],
    )
    claim = {"claimName": cluster.volume, "readOnly": True}
    predictor = _given(
        model=model,
        volumes=[{"name": "workspace", "persistentVolumeClaim": claim}] if mounts else [],
        serviceAccountName=cluster.service_account,
        imagePullSecrets=[{"name": secret} for secret in cluster.pull_secrets],
        nodeSelector=cluster.node_selector,
        tolerations=cluster.tolerations,
        affinity=cluster.affinity,
    )
    labels = {"opendatahub.io/dashboard": "true", "trainlane/version": version, **cluster.labels}
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": _given(name=name, namespace=cluster.namespace, labels=labels, annotations=cluster.annotations),
        "spec": {"predictor": predictor},
    }
