"""The SR-IOV operator's objects for RoCE: for each NIC port, a node policy and a network. Contacts nothing."""

import ipaddress
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from trainlane.errors import InputError

OPERATOR_NAMESPACE = "openshift-sriov-network-operator"
_CAPABLE = {"feature.node.kubernetes.io/network-sriov.capable": "true"}


@dataclass(frozen=True)
class _Rail:
    port: str
    subnet: ipaddress.IPv4Network | ipaddress.IPv6Network
    vlan: int

    @property
    def name(self) -> str:
        return "roce-" + re.sub(r"[^a-z0-9]+", "-", self.port.lower()).strip("-")

    @property
    def resource(self) -> str:
        return self.name.replace("-", "_")  # the device plugin allows no hyphen


def _rail(text: str) -> _Rail:
    match = re.fullmatch(r"([A-Za-z0-9][\w.-]{0,14})=([^,]+/\d+)(?:,vlan=(\d+))?", text.strip(), re.ASCII)
    if not match:
        raise InputError(f"'{text}' should be PORT=SUBNET or PORT=SUBNET,vlan=N, such as ens1f0=192.168.1.0/24.")
    try:
        rail = _Rail(match[1], ipaddress.ip_network(match[2]), int(match[3] or 0))
    except ValueError as error:
        raise InputError(f"'{text}' has no valid subnet: {error}.") from None
    if rail.vlan > 4094:
        raise InputError(f"'{text}' has no valid VLAN: the highest is 4094.")
    if rail.subnet.num_addresses < 4:
        raise InputError(f"'{text}' has no room for two pods. Give a larger subnet.")
    return rail


def _rails(ports: Sequence[str]) -> list[_Rail]:
    rails = [_rail(text) for text in ports]
    for index, rail in enumerate(rails):
        for earlier in rails[:index]:
            if earlier.name == rail.name:
                raise InputError(f"The port {rail.port} is named twice.")
            if earlier.subnet.overlaps(rail.subnet):
                raise InputError(f"The subnets of {earlier.port} and {rail.port} overlap. Give each port its own.")
    return rails


def objects(
    ports: Sequence[str],
    *,
    namespace: str,
    operator_namespace: str = OPERATOR_NAMESPACE,
    functions: int = 8,
    mtu: int = 9000,
    node_selector: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """`ports` are `PORT=SUBNET[,vlan=N]`. The operator makes the attachments in `namespace`, where the jobs run."""
    if functions < 1 or mtu < 1280:
        raise InputError(
            f"A port needs 1 or more virtual functions and an MTU of 1280 or more, not {functions} and {mtu}."
        )
    if not namespace:
        raise InputError("The SR-IOV networks need --namespace: the operator makes their attachments there.")
    made = []
    for rail in _rails(ports):
        policy = {
            "nodeSelector": dict(node_selector or _CAPABLE),
            "nicSelector": {"pfNames": [rail.port]},
            "numVfs": functions,
            "mtu": mtu,
            "deviceType": "netdevice",
            "isRdma": True,
        }
        ipam = json.dumps({"type": "whereabouts", "range": str(rail.subnet)})
        network = {"networkNamespace": namespace, "ipam": ipam, **({"vlan": rail.vlan} if rail.vlan else {})}
        made += [
            {
                "apiVersion": "sriovnetwork.openshift.io/v1",
                "kind": kind,
                "metadata": {"name": rail.name, "namespace": operator_namespace},
                "spec": {"resourceName": rail.resource, **spec},
            }
            for kind, spec in (("SriovNetworkNodePolicy", policy), ("SriovNetwork", network))
        ]
    return made


def render(ports: Sequence[str], **options: Any) -> str:
    """`objects` as YAML, under a comment with the settings that use them."""
    rails = _rails(ports)
    return (
        "# Applying a node policy may drain and reboot the nodes that it selects. Afterwards, put this in the recipe,\n"
        "# with your operator's resource prefix if that is not openshift.io:\n"
        "#   network:\n"
        f"#     attachments: [{', '.join(rail.name for rail in rails)}]\n"
        f"#     rdma_resource: [{', '.join(f'openshift.io/{rail.resource}' for rail in rails)}]\n"
        f"#     rdma: require\n{yaml.safe_dump_all(objects(ports, **options), sort_keys=False, explicit_start=True)}"
    )
