"""Which interfaces and RDMA ports should carry training traffic, and what stands in the way of each."""

import fnmatch
import re

from trainlane.node.sysfs import Gid, Interface, RdmaPort, Sysfs
from trainlane.settings.sections.network import Network
from trainlane.workspace.observations import Finding, Level, Port

_GRANT = "Name the device plugin's resource in network.rdma_resource, and give its SR-IOV policy isRdma: true."
# Multus and Slingshot names. A bridge or a VPN is secondary too, but leads to no other node.
_FABRIC_NAME = re.compile(r"net\d+(-\d+)?|hsn\d+")


class Discovery:
    def __init__(self, sysfs: Sysfs, network: Network, *, is_pod: bool) -> None:
        self._sysfs = sysfs
        self._level: Level = "error" if network.rdma == "require" else "warning"
        self.all_interfaces, self.all_ports = sysfs.interfaces(), sysfs.ports()
        self.findings: list[Finding] = []
        self.gids: dict[str, Gid] = {}  # by the port's name
        self.is_named = bool(network.interfaces or (network.attachments and is_pod))
        named = self._named(network) if self.is_named else []
        self.interfaces = [name for name in named if self._works(name)] if self.is_named else self._secondary()
        self.ports = [] if network.rdma == "off" else self._ports()

    def _find(self, check: str, level: Level, message: str, fix: str) -> None:
        self.findings.append(Finding(check=check, level=level, message=message, fix=fix))

    def _named(self, network: Network) -> list[str]:
        if network.interfaces:
            fix = "Correct network.interfaces, or attach its network with network.attachments."
            wanted = [(name, [name], "network.interfaces") for name in network.interfaces]
        else:
            fix = "Check that Multus runs and knows this network, or name the real interface in network.interfaces."
            names = [given.partition("@")[2] or f"net{n}" for n, given in enumerate(network.attachments, 1)]
            # Multi-NIC CNI makes net1-0, net1-1 and so on of one attachment.
            wanted = [(n, [n, f"{n}-[0-9]*"], a) for n, a in zip(names, network.attachments, strict=True)]
        found: list[str] = []
        for name, patterns, origin in wanted:
            matches = [have for have in self.all_interfaces if any(fnmatch.fnmatchcase(have, p) for p in patterns)]
            found += [match for match in matches if match not in found]
            if not matches:
                have = ", ".join(list(self.all_interfaces)[:12]) or "none"
                self._find("interfaces", "error", f"The interface {name} ({origin}) is missing; found: {have}.", fix)
        return found

    def _works(self, name: str, level: Level = "error") -> bool:
        interface = self.all_interfaces[name]
        if not interface.is_up:
            self._find("interfaces", level, f"The interface {name} is down.", "Check its cable and its switch port.")
        elif interface.addresses == []:
            self._find("interfaces", level, f"The interface {name} has no IP address.", "Check the network's IPAM.")
        return interface.is_up and interface.addresses != []

    def _secondary(self) -> list[str]:
        if names := [name for name in self.all_interfaces if _FABRIC_NAME.fullmatch(name)]:
            return [name for name in names if self._works(name, "warning")]
        primary = self._sysfs.primary()
        usable = [i for i in self.all_interfaces.values() if i.is_up and i.addresses != [] and self._ports_of(i)]
        return [i.name for i in usable if i.name != primary] or [i.name for i in usable]

    def _ports_of(self, interface: Interface) -> list[RdmaPort]:
        """A macvlan interface has no PCI link, so the GID table's owners come first."""
        owned = [port for port in self.all_ports if interface.name in port.owners]
        return owned or [port for port in self.all_ports if port.device in interface.devices]

    def _ports(self) -> list[Port]:
        found: dict[str, Port] = {}
        for name in self.interfaces:
            interface = self.all_interfaces[name]
            candidates = self._ports_of(interface)
            active = [port for port in candidates if port.state == "ACTIVE"]
            for candidate in active or candidates:
                if port := self._usable(candidate, interface):
                    found.setdefault(port.name, port)
        # InfiniBand needs no interface, and many sites give an address to only one of a node's ports.
        if not (found and self.is_named):
            bare = [
                Port(device=port.device, number=port.number, link="InfiniBand", rate=port.rate)
                for port in self.all_ports
                if (port.link_layer, port.state) == ("InfiniBand", "ACTIVE") and not self._sysfs.why_closed(port.device)
            ]
            if bare:
                return [found.get(port.name, port) for port in bare]
        return list(found.values())

    def _usable(self, port: RdmaPort, interface: Interface) -> Port | None:
        name = f"{port.device}:{port.number}"
        subject = f"The RDMA port {name} of {interface.name}"
        if port.state != "ACTIVE":
            message = f"{subject} is {port.state or 'in an unknown state'}, not ACTIVE."
            self._find("rdma", self._level, message, "Check its cable, its switch port and any subnet manager.")
            return None
        if why := self._sysfs.why_closed(port.device):
            self._find("rdma", self._level, f"{subject} {why}.", _GRANT)
            return None
        link: dict[str, object] = {"link": "InfiniBand"}
        if port.link_layer != "InfiniBand":
            own = [gid for gid in port.gids if gid.interface == interface.name]
            own = [gid for gid in own if interface.addresses is None or gid.address in interface.addresses]
            if not own:
                fix = "Give the interface an IP address, and enable RoCE v2 on the NIC."
                self._find("rdma", self._level, f"{subject} has no RoCE v2 GID for the interface's address.", fix)
                return None
            gid = self.gids.setdefault(name, min(own, key=lambda gid: gid.address.version))
            link = {"link": "RoCE", "gid_index": gid.index, "address": str(gid.address)}
        place = {"device": port.device, "number": port.number, "interface": interface.name}
        return Port.model_validate(place | link | {"mode": interface.mode, "rate": port.rate})

    def why_no_rdma(self) -> tuple[str, str]:
        """The missing piece, and its fix."""
        if any(finding.check == "rdma" for finding in self.findings):
            return "no RDMA port is usable", "Fix one of the ports."
        if not self.all_ports:
            return "this node has no RDMA device", f"Attach an RDMA network with network.attachments. {_GRANT}"
        devices = ", ".join(f"{port.device}:{port.number} is {port.state}" for port in self.all_ports[:8])
        where = ", ".join(self.interfaces) or "any interface with an address"
        return f"no usable RDMA port belongs to {where} ({devices})", f"Check network.interfaces. {_GRANT}"
