"""Lists every field in which the rendered recipe differs from the manifest.

The list comes from comparing the two, so a field that nothing here has heard of is listed like any other.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kubernetes.utils import parse_quantity

from trainlane.compat import manifest_pod, manifest_volumes
from trainlane.compat.manifest_fields import (
    CONTAINER,
    JOB,
    POD,
    Draft,
    Fields,
    Place,
    roles,
    templates,
    training_container,
)
from trainlane.compat.manifest_variables import Variables
from trainlane.settings.text import typed

_Leaves = dict[Place, str]

_SHOWN = 200  # characters of a path or a value
_LEFT, _CHANGED, _ADDED = "left out", "changed", "added"
_SECURITY = "the restricted pod policy asks for that; network.capabilities gives capabilities back"
_NOT_ROOT = (
    "an image that runs as root does not start, unless cluster.pod_patch has "
    "{spec: {securityContext: {runAsNonRoot: false}}}"
)
_PATCH = "no setting stands for that, but cluster.pod_patch can add it to a PyTorchJob"
_CHANGEABLE = "cluster.pod_patch can change that"
_REMARKS: dict[tuple[str, Place], str] = {
    (_LEFT, (POD, "spec")): _PATCH,
    (_LEFT, (CONTAINER,)): _PATCH,
    (_LEFT, (CONTAINER, "resources")): "cluster.resources can add it",
    (_ADDED, (JOB, "spec", "runPolicy")): "they keep a job from outliving its run",
    (_ADDED, (POD, "spec")): _CHANGEABLE,
    (_ADDED, (CONTAINER,)): _CHANGEABLE,
    (_ADDED, (CONTAINER, "envFrom")): "it comes from cluster.secrets",
    (_ADDED, (POD, "spec", "securityContext")): _SECURITY,
    (_ADDED, (POD, "spec", "securityContext", "fsGroupChangePolicy")): "pods start sooner on a PVC with many files",
    (_ADDED, (CONTAINER, "securityContext")): _SECURITY,
    (_ADDED, (CONTAINER, "securityContext", "runAsNonRoot")): _NOT_ROOT,
    (_ADDED, (CONTAINER, "securityContext", "readOnlyRootFilesystem")): (
        f"a program can write only to /tmp and its volumes, and {_CHANGEABLE}"
    ),
    (_ADDED, (CONTAINER, "env")): "they outrank the image's values, and cluster.env outranks them",
    (_ADDED, (CONTAINER, "volumeMounts")): "a volume hides what the image has there",
    (_CHANGED, (POD, "spec", "terminationGracePeriodSeconds")): "it is 5 s more than cluster.grace_seconds",
}


def _flat(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    """Lists of named things go by name."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        names = [item.get("name") if isinstance(item, dict) else None for item in value]
        is_named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        value = dict(zip(names if is_named else range(len(value)), value, strict=True))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, (*place, str(key)))
    elif isinstance(value, list):
        if value:
            yield place, f"[{', '.join(map(str, value))}]"
    elif value is not None:
        yield place, str(value).lower() if isinstance(value, bool) else value if isinstance(value, str) else repr(value)


def _container(container: Fields, spec: Fields) -> dict[str, Any]:
    """With Kubernetes' defaults filled in, so that two spellings of the same compare as equal."""
    fields = container.without()
    variables = Variables(container)
    sources = {name: entry.values.get("valueFrom") for name, entry in variables.deferred.items()}
    fields["env"] = {name: sources.get(name) or value for name, value in variables.values.items()}
    for entry in container.items("env"):
        unknown = entry.without("name", "value", "valueFrom")
        fields["env"] |= {f"{entry.text('name')}.{key}": value for key, value in unknown.items()}
    fields["envFrom"] = {}
    for index, entry in enumerate(container.items("envFrom")):
        kind = next((kind for kind in ("secretRef", "configMapRef") if kind in entry), "")
        source = entry.section(kind)
        fields["envFrom"][f"{kind}.{source.text('name')}" if kind else index] = entry.without(kind) | source.values
    resources = container.section("resources")
    limits, requests = ({n: a for n, a in resources.texts(side).items() if a} for side in ("limits", "requests"))
    requests = limits | requests
    used = [name for name in requests if {requests[name], limits.get(name, "0")} != {"0"}]
    fields["resources"] = resources.values | {
        side: {name: amounts[name] for name in used if name in amounts}
        for side, amounts in (("requests", requests), ("limits", limits))
    }
    volumes = manifest_volumes.sources(spec)
    fields["volumeMounts"] = {}
    for path, mount in manifest_volumes.mounts(container).items():
        volume = volumes[mount.text("name")].without("name") if mount.text("name") in volumes else {}
        container.draft.repeat(str(volume), f"the volume {mount.text('name')}")
        options = {key: value for key, value in mount.without("mountPath").items() if value != ""}
        options["readOnly"] = typed(options.get("readOnly")) or None
        fields["volumeMounts"][path] = options | {kind: value or "{}" for kind, value in volume.items()}
    inherited = {"runAsNonRoot": spec.section("securityContext").values.get("runAsNonRoot")}
    fields["securityContext"] = inherited | container.section("securityContext").values
    return fields


def _of_template(template: Fields) -> _Leaves:
    spec, metadata, container = template.section("spec"), template.section("metadata"), training_container(template)
    annotations: dict[str, Any] = metadata.texts("annotations")
    if names := manifest_pod.attachments(annotations.get(manifest_pod.NETWORKS, ""), template.draft):
        annotations[manifest_pod.NETWORKS] = names
    mounted = {mount.text("name") for mount in container.items("volumeMounts")}
    rest = spec.values | {
        "containers": [other.values for other in spec.items("containers") if other.values is not container.values],
        "volumes": [volume.values for volume in spec.items("volumes") if volume.text("name") not in mounted],
        "securityContext": spec.section("securityContext").without("runAsNonRoot"),
    }
    pod = template.values | {"metadata": metadata.values | {"annotations": annotations}, "spec": rest}
    return dict([*_flat(pod, (POD,)), *_flat(_container(container, spec), (CONTAINER,))])


def _of_job(job: Fields) -> _Leaves:
    spec, known = job.section("spec"), roles(job)
    others = {
        name: role
        for name, role in spec.section("pytorchReplicaSpecs").values.items()
        if not any(role is other.values for other in known.values())
    }
    replicas = {
        name: (role.without("template") if role.take("replicas", int, 1) else role.values)
        | {"replicas": role.text("replicas") or "1", "restartPolicy": role.text("restartPolicy") or "OnFailure"}
        for name, role in known.items()
    }
    whole = job.values | {"spec": spec.values | {"pytorchReplicaSpecs": others | replicas}}
    return dict(_flat(whole, (JOB,))) | _of_template(templates(job)[-1])


def _is_same(place: Place, one: str | None, other: str | None) -> bool:
    if one is None or other is None or one == other:
        return one == other
    if place[1] == "resources" or place[-1] == "sizeLimit":
        try:
            return bool(parse_quantity(one) == parse_quantity(other))
        except (ValueError, ArithmeticError):
            return False
    value = typed(one)  # such as True, or a file mode in octal
    return not isinstance(value, str) and str(value).lower() == other


def _differing(before: _Leaves, after: _Leaves) -> list[Place]:
    return [place for place in before | after if not _is_same(place, before.get(place), after.get(place))]


def _prefixes(place: Place) -> list[Place]:
    return [place[:length] for length in range(1, len(place) + 1)]


def _name(place: Place) -> str:
    return ".".join(place if place[0] == POD else place[1:]).removeprefix("spec.pytorchReplicaSpecs.")[:_SHOWN]


def _of_master(master: _Leaves, worker: _Leaves) -> Iterator[str]:
    shared = {prefix for place in master for prefix in _prefixes(place)}
    shared &= {prefix for place in worker for prefix in _prefixes(place)}
    places = (next((p for p in _prefixes(place) if p not in shared), place) for place in _differing(master, worker))
    if names := dict.fromkeys(("containers.pytorch." * (place[0] == CONTAINER)) + _name(place) for place in places):
        yield f"the Master's own {', '.join(names)}: all nodes get the Worker's"


def notes(manifest: dict[str, Any], rendered: dict[str, Any], draft: Draft) -> Iterator[str]:
    """Only the rendered job's values are shown, as the manifest's may be credentials."""
    job = Fields(manifest, "", Draft(draft.origin))
    before, after = _of_job(job), _of_job(Fields(rendered, "", Draft(draft.origin)))
    if len(both := templates(Fields(manifest, "", Draft(draft.origin)))) == 2:
        yield from _of_master(_of_template(both[0]), {place: before[place] for place in before if place[0] != JOB})
    before |= {(CONTAINER, "env", name): value for name, value in draft.exported.items()}
    kept = {prefix for place in (*after, *draft.outcomes) for prefix in _prefixes(place)}
    groups: dict[str, dict[str, dict[str, None]]] = {kind: defaultdict(dict) for kind in ("", _LEFT, _CHANGED, _ADDED)}
    for place in _differing(before, after):
        prefixes = _prefixes(place)[::-1]
        if explained := next((prefix for prefix in prefixes if prefix in draft.outcomes), None):
            groups[""][draft.outcomes[explained]][_name(explained)] = None
            continue
        kind = _LEFT if place not in after else _CHANGED if place in before else _ADDED
        remark = next((f"; {_REMARKS[kind, prefix]}" for prefix in prefixes if (kind, prefix) in _REMARKS), "")
        if kind == _LEFT:
            whole = next((p for p in _prefixes(place) if p not in kept and p[1:] != ("env",)), place)
            groups[kind][kind + remark][_name(whole)] = None
        elif place[:2] + place[3:] != (CONTAINER, "volumeMounts", "name"):  # a new volume's name tells nothing
            shown = place[:3] if (kind, *place[:2]) == (_ADDED, CONTAINER, "env") else place  # not its source's fields
            groups[kind][kind + remark][f"{_name(shown)}={after[place][:_SHOWN]}"] = None
    for group in groups.values():
        yield from (f"{', '.join(names)}: {outcome}" for outcome, names in group.items() if outcome)
