"""A pod's volumes as settings, and a place for the workspace that hides none of them."""

import math
import posixpath
from collections import Counter
from typing import Any

from trainlane.compat.manifest_fields import CONTAINER, POD, Draft, Fields
from trainlane.compat.manifest_resources import quantity
from trainlane.errors import InputError
from trainlane.launch.kubernetes.pod import MOUNT_OPTIONS
from trainlane.settings.text import typed
from trainlane.workspace.layout import DEFAULT_VOLUME, MOUNT

_APART = "/trainlane-workspace"


def sources(spec: Fields) -> dict[str, Fields]:
    return {volume.text("name"): volume for volume in spec.items("volumes")}


def mounts(container: Fields) -> dict[str, Fields]:
    return {posixpath.normpath(f"/{m.text('mountPath').lstrip('/')}"): m for m in container.items("volumeMounts")}


def _shm(source: Fields, options: dict[str, Any]) -> int | None:
    folder = source.section("emptyDir")
    size = folder.text("sizeLimit")
    if options or folder.text("medium") != "Memory" or not size or source.draft.is_placeholder(size):
        return None
    return math.ceil(quantity(size, folder))


def carry(spec: Fields, container: Fields, draft: Draft) -> None:
    volumes, mounted = sources(spec), mounts(container)
    uses = Counter(mount.text("name") for mount in mounted.values())
    carried: dict[str, Any] = {}
    for path, mount in mounted.items():
        name = mount.text("name")
        if name not in volumes:
            raise InputError(
                f"{draft.origin}: {path} mounts the volume '{name}', which is not among the pod's volumes."
            )
        source, claim = volumes[name], volumes[name].section("persistentVolumeClaim")
        draft.repeat(str(source.values), f"the volume {name}")
        draft.explain((CONTAINER, "volumeMounts", path, "name"), "")
        given = {key: mount.text(key) for key in MOUNT_OPTIONS} | {"readOnly": mount.take("readOnly", bool, False)}
        options = {key: value for key, value in given.items() if value}
        if path == "/dev/shm" and uses[name] == 1 and (size := _shm(source, options)):
            draft.values["cluster.shm"] = size
            continue
        carried[path] = typed(source.without("name")) | options
        if not claim.values and uses[name] > 1:  # or each mount would get an empty folder of its own
            carried[path]["name"] = f"shared-{name}"[-63:].lstrip("-")
        is_writable = "readOnly" not in options and not claim.take("readOnly", bool, False)
        if "claimName" in claim and is_writable and "subPathExpr" not in options and not draft.pvc_mount:
            draft.values["cluster.volume"], draft.pvc_mount = claim.text("claimName"), (path, mount.text("subPath"))
    draft.put("cluster.volumes", carried)
    if uses:
        draft.note(f"the volumes {', '.join(uses)}: mounted as before, under names that Trainlane gives them")
    for name in volumes.keys() - uses.keys():
        draft.explain((POD, "spec", "volumes", name), "left out; the container that trains does not mount it")


def place_workspace(draft: Draft) -> None:
    """A script may need what the image has at our usual place, as many images keep their code there."""
    carried = draft.values.get("cluster.volumes", {})
    claim = draft.values.get("cluster.volume")
    free = [MOUNT, _APART] if "train.script" not in draft.values else [_APART]
    own = draft.pvc_mount[0] if draft.pvc_mount else ""
    is_whole = carried.get(own) == {"persistentVolumeClaim": {"claimName": claim}}
    if is_whole and own not in ("/", "/tmp", "/dev/shm") and (own == MOUNT or free == [_APART]):
        free.insert(0, own)
    others = [f"{path}/" for path in carried if not (is_whole and path == own)]
    path = next((path for path in free if not any(other.startswith(f"{path}/") for other in others)), _APART)
    if path == own and is_whole:
        del carried[own]
    else:
        draft.explain((CONTAINER, "volumeMounts", path), "added, for the workspace; it hides what the image has there")
    draft.values["cluster.mount_path"] = path
    if claim:
        draft.note(f"the PVC {claim} now holds the workspace too, so it gets runs/ and must be ReadWriteMany")
    else:
        draft.note(
            f"the job has no writable PVC, and a run needs one: `trainlane setup` makes the PVC {DEFAULT_VOLUME}, "
            "or set cluster.volume"
        )
