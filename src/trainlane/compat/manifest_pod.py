"""A PyTorchJob's pod as settings: its networks, resources, volumes and place."""

import json
import math
import re
from typing import Any

from kubernetes.utils import parse_quantity

from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.errors import InputError
from trainlane.workspace.layout import MOUNT

_CONTAINER = "pytorch"  # the name that the operator requires
_NETWORKS = "k8s.v1.cni.cncf.io/networks"
_GPUS = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd"}
_RDMA = re.compile(r"roce|rdma|sriov|mellanox|mlnx|hostdev|^openshift\.io/")


def carry(template: Fields, draft: Draft) -> Fields:
    """Gives the container that trains."""
    spec = template.section("spec")
    containers = spec.items("containers")
    if not containers:
        raise InputError(f"{spec.origin}: {spec.path} has no containers.")
    container = next((item for item in containers if item.text("name") == _CONTAINER), containers[0])
    for other in (*containers, *spec.items("initContainers")):
        if other is not container:
            draft.note(f"the container {other.text('name')}: only the one that trains is kept")
            other.skip(*other.values)
    if image := container.text("image"):
        draft.values["cluster.image"] = image
        draft.note(f"the image {image} needs Trainlane installed in it; or set cluster.image to one that has")
    _networks(template.section("metadata").texts("annotations"), draft)
    _volumes(spec, container, draft)
    _security(container.section("securityContext"), draft)
    draft.put("cluster.service_account", spec.text("serviceAccountName") or spec.text("serviceAccount"))
    draft.put("cluster.priority_class", spec.text("priorityClassName"))
    draft.put("cluster.node_selector", spec.texts("nodeSelector"))
    draft.put("cluster.tolerations", spec.take("tolerations", list, []))
    draft.put("cluster.affinity", spec.take("affinity", dict, {}))
    draft.put("cluster.pull_secrets", [item.text("name") for item in spec.items("imagePullSecrets")])
    draft.put("cluster.grace_seconds", spec.take("terminationGracePeriodSeconds", int, 0) or None)
    spec.skip("restartPolicy", "serviceAccount")
    container.skip("name", "ports")  # the operator's own serves
    return container


def _networks(annotations: dict[str, str], draft: Draft) -> None:
    text = annotations.get(_NETWORKS, "").strip()
    if not text.startswith("["):
        draft.put("network.attachments", annotations.pop(_NETWORKS, ""))
    else:
        try:
            selected = json.loads(text)
            is_plain = all(
                network["name"] and network.keys() <= {"name", "namespace", "interface"} for network in selected
            )
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"The annotation {_NETWORKS} is not a JSON list of named networks: {error}") from None
        if is_plain:  # else it stays an annotation, addresses and routes included
            names = [f"{n.get('namespace', '')}/{n['name']}@{n.get('interface', '')}".strip("/@") for n in selected]
            draft.put("network.attachments", names)
            del annotations[_NETWORKS]
    draft.put("cluster.annotations", annotations)


def _security(context: Fields, draft: Draft) -> None:
    capabilities = context.section("capabilities")
    capabilities.skip("drop")
    draft.put("network.capabilities", capabilities.words("add"))
    if context.take("privileged", bool, False):
        draft.note("privileged: the nodes run unprivileged, and `trainlane doctor` tells what RDMA then lacks")


def _volumes(spec: Fields, container: Fields, draft: Draft) -> None:
    sources = {}
    for volume in spec.items("volumes"):
        sources[volume.text("name")] = {key: value for key, value in volume.values.items() if key != "name"}
        volume.skip(*volume.values)
    mounted: dict[str, Any] = {}
    unused = dict.fromkeys(sources)
    for mount in container.items("volumeMounts"):
        name, path = mount.text("name"), mount.text("mountPath").rstrip("/")
        if name not in sources:
            raise InputError(f"{spec.origin}: {path} mounts the volume '{name}', which is not among the pod's volumes.")
        unused.pop(name, None)
        draft.repeat(str(sources[name]), f"the volume {name}")
        options = {"subPath": mount.text("subPath"), "readOnly": mount.take("readOnly", bool, False)}
        source = sources[name] | {key: value for key, value in options.items() if value}
        if path == "/dev/shm" and (size := _memory_volume(source)):
            draft.values["cluster.shm"] = math.ceil(_quantity(size, spec))
            continue
        claim = Fields(source, name, spec.origin).section("persistentVolumeClaim")
        is_writable = not options["readOnly"] and not claim.take("readOnly", bool, False)
        if "claimName" in claim and is_writable and not draft.pvc_mount:
            draft.values["cluster.volume"], draft.pvc_mount = claim.text("claimName"), (path, options["subPath"])
            if path == MOUNT and not options["subPath"]:
                continue
        if path == MOUNT:
            draft.note(f"the volume {name}: {MOUNT} is where the nodes see the workspace")
        else:
            mounted[path] = source
    draft.put("cluster.volumes", mounted)
    for name in unused:
        draft.note(f"the volume {name}: the container that trains does not mount it")
    if not draft.pvc_mount:
        draft.note("the job has no writable PVC, and a run needs one: see `trainlane setup`, and set cluster.volume")


def _memory_volume(source: dict[str, Any]) -> Any:
    folder = source.get("emptyDir")
    return folder.get("sizeLimit") if isinstance(folder, dict) and folder.get("medium") == "Memory" else None


def _quantity(text: Any, where: Fields) -> float:
    try:
        return float(parse_quantity(text))
    except ValueError:
        raise InputError(
            f"{where.origin}: '{text}' in {where.path} is not a quantity, such as 2, 500m or 64Gi."
        ) from None


def carry_resources(resources: Fields, draft: Draft) -> None:
    """Call it last, as the number of GPUs follows from that of the processes wherever the two agree."""
    requests = resources.texts("requests")
    amounts, values = requests | resources.texts("limits"), draft.values
    if smaller := {n: a for n, a in requests.items() if _quantity(a, resources) != _quantity(amounts[n], resources)}:
        container = {"name": _CONTAINER, "resources": {"requests": smaller}}
        values["cluster.pod_patch"] = {"spec": {"containers": [container]}}
    for name, key in (("cpu", "cluster.cpus"), ("memory", "cluster.memory")):
        if name in amounts:
            amount = _quantity(amounts.pop(name), resources)
            values[key] = amount if name == "cpu" else math.ceil(amount)
        else:
            draft.note(f"the job had no {name} limit, and the nodes get the default one; {key} sets it")
    wants_cpu = values.pop("cluster.accelerator", "") == "cpu"
    if gpu := next((name for name in _GPUS if _quantity(amounts.get(name, 0), resources)), None):
        values["cluster.accelerator"] = "cpu" if wants_cpu else _GPUS[gpu]
        if str(values.setdefault("cluster.procs_per_node", amounts[gpu])) == amounts[gpu] and not wants_cpu:
            del amounts[gpu]
    rdma = {name: amounts.pop(name) for name in list(amounts) if _RDMA.search(name)}
    draft.put("network.rdma_resource", [f"{name}={count}".removesuffix("=1") for name, count in rdma.items()])
    draft.put("cluster.resources", amounts)
    if values.get("network.rdma") == "auto" and gpu and not wants_cpu and values["cluster.nodes"] > 1:
        values["network.rdma"] = "require"  # it is what ENABLE_RDMA asked for
