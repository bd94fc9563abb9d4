"""A PyTorchJob's pod as settings: its image, networks, security context and place.

`cluster.pod_patch` gets only what a TrainJob can carry too, as a recipe does not say which kind it runs as.
"""

import json
import re

from trainlane.compat.manifest_fields import CONTAINER, POD, Draft, Fields
from trainlane.errors import InputError
from trainlane.settings.text import typed

NETWORKS = "k8s.v1.cni.cncf.io/networks"
_ATTACHMENT = re.compile(r"([\w.-]+/)?[\w.-]+(@[\w.-]+)?")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"  # the whole manifest again, credentials included


def attachments(text: str, draft: Draft) -> list[str] | None:
    """The Multus annotation as `network.attachments` spells it. None if it has more, such as addresses and routes."""
    if not text.strip().startswith("["):
        names = [name.strip() for name in text.split(",")]
    else:
        try:
            selected = json.loads(text)
            names = [f"{n.get('namespace', '')}/{n['name']}@{n.get('interface', '')}".strip("/@") for n in selected]
        except (ValueError, AttributeError, KeyError, RecursionError) as error:
            raise InputError(
                f"{draft.origin}: the annotation {NETWORKS} is not a JSON list of named networks: {error}"
            ) from None
        if any(network.keys() - {"name", "namespace", "interface"} for network in selected):
            return None
    return names if all(map(_ATTACHMENT.fullmatch, names)) else None


def _annotations(job: Fields, template: Fields, draft: Draft) -> None:
    annotations = job.section("metadata").texts("annotations")
    for name in (_LAST_APPLIED, NETWORKS):  # on the job, the second had no effect
        annotations.pop(name, None)
    annotations |= template.section("metadata").texts("annotations")
    if names := attachments(annotations.get(NETWORKS, ""), draft):
        draft.values["network.attachments"] = names
        del annotations[NETWORKS]
    draft.put("cluster.annotations", annotations)


def _security(spec: Fields, container: Fields, draft: Draft) -> None:
    """What the job says outranks our defaults."""
    context, shared = container.section("securityContext"), spec.section("securityContext")
    capabilities = context.section("capabilities")
    draft.put("network.capabilities", capabilities.words("add"))
    own = context.without("capabilities", "privileged")
    if capabilities.words("drop") not in ([], ["ALL"]):
        own["capabilities"] = {"drop": capabilities.words("drop")}
    for given, patch in ((shared.values, draft.patch_pod), (own, draft.patch_container)):
        fields = {name: value for name, value in typed(given).items() if value is not None}
        if fields.get("runAsUser") == 0 and "runAsNonRoot" not in fields:
            fields["runAsNonRoot"] = False
            draft.explain((CONTAINER, "securityContext", "runAsNonRoot"), "now false, as the job asks for the UID 0")
        if fields:
            patch(securityContext=fields)
    draft.explain(
        (CONTAINER, "securityContext", "privileged"),
        "left out; the nodes run unprivileged, and `trainlane doctor` tells what RDMA then lacks",
    )


def carry(job: Fields, template: Fields, container: Fields, draft: Draft) -> None:
    spec = template.section("spec")
    if image := container.text("image"):
        draft.values["cluster.image"] = image
        draft.note(f"the image {image} needs Trainlane installed in it; or set cluster.image to one that has")
    _annotations(job, template, draft)
    _security(spec, container, draft)
    draft.put("cluster.service_account", spec.text("serviceAccountName") or spec.text("serviceAccount"))
    draft.explain((POD, "spec", "serviceAccount"), "left out; serviceAccountName replaces it")
    draft.put("cluster.priority_class", spec.text("priorityClassName"))
    draft.put("cluster.node_selector", spec.texts("nodeSelector"))
    draft.put("cluster.tolerations", spec.document("tolerations", list))
    draft.put("cluster.affinity", spec.document("affinity", dict))
    draft.put("cluster.pull_secrets", [item.text("name") for item in spec.items("imagePullSecrets")])
    draft.put("cluster.grace_seconds", spec.take("terminationGracePeriodSeconds", int, 0) or None)
    for name in ("automountServiceAccountToken", "enableServiceLinks"):
        if name in spec:
            draft.patch_pod(**{name: spec.take(name, bool, None)})
