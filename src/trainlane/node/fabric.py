"""From what was discovered to NCCL's and gloo's environment variables. A value that the user gave always wins."""

import ipaddress
from collections import Counter
from collections.abc import Mapping

from trainlane.node.discovery import Discovery
from trainlane.node.libraries import Version, dotted
from trainlane.settings.sections.network import Network
from trainlane.workspace.observations import Finding, Level, Port

_CHOOSES_GID = (2, 21, 0)
_SKIPS_UNREADABLE_GIDS = (2, 26, 2)


def selects(rule: str, name: str, port: int | None = None) -> bool:
    """NCCL's filter: prefixes, made exact by a leading `=` and turned round by a leading `^`."""
    body = rule.removeprefix("^")
    for item in body.removeprefix("=").split(","):
        prefix, number, *_ = *item.split(":"), ""
        if prefix and (name == prefix if body[:1] == "=" else name.startswith(prefix)) and number in ("", str(port)):
            return body == rule
    return body != rule or not rule


class Fabric:
    def __init__(
        self, found: Discovery, network: Network, given: Mapping[str, str], nccl: Version | None, *, slingshot: bool
    ) -> None:
        self._found, self._network, self._given, self._nccl = found, network, given, nccl
        self.findings = list(found.findings)
        self.variables: dict[str, str] = {}
        # Libfabric finds its own devices, so neither NCCL_IB_HCA nor NCCL_NET=IB applies.
        named = given.get("NCCL_NET", "")
        is_plugin = bool(named) and not named.lower().startswith(("ib", "socket"))
        self.plugin = "" if network.rdma == "off" else named if is_plugin else "libfabric" if slingshot else ""
        self.ports = [] if self.plugin else found.ports
        self._sockets()
        if self.ports:
            self._devices()
        self._mode()
        level = None if network.gpudirect_level == "auto" else network.gpudirect_level
        tuning = {"IB_TC": network.traffic_class, "IB_SL": network.service_level, "IB_TIMEOUT": network.ib_timeout}
        for name, value in (tuning | {"NET_GDR_LEVEL": level}).items():
            if value is not None:
                self._set(f"NCCL_{name}", str(value), f"the network settings ask for {value}")

    def _find(self, check: str, level: Level, message: str, fix: str = "") -> None:
        self.findings.append(Finding(check=check, level=level, message=message, fix=fix))

    def _contradict(self, name: str, fact: str, level: Level = "warning") -> None:
        fix = f"Remove {name} from cluster.env, the image or nccl.conf, unless you mean it."
        self._find("variables", level, f"{name}={self._given[name]} was given and wins, but {fact}.", fix)

    def _set(self, name: str, value: str, fact: str = "") -> None:
        if name not in self._given:
            self.variables[name] = value
        elif fact and self._given[name].lower() != value.lower():
            self._contradict(name, fact)

    def _sockets(self) -> None:
        chosen, existing = self._found.interfaces, self._found.all_interfaces
        if chosen:
            self._find("interfaces", "ok", f"Training traffic goes over {', '.join(chosen)}.")
            self._set("NCCL_SOCKET_IFNAME", "=" + ",".join(chosen))
            self._set("GLOO_SOCKET_IFNAME", ",".join(chosen))
        for name, mark in (("NCCL_SOCKET_IFNAME", ""), ("GLOO_SOCKET_IFNAME", "=")):
            if rule := self._given.get(name):
                taken = [interface for interface in existing if selects(mark + rule, interface)]
                if not taken:
                    self._contradict(name, "this node has no such interface")
                elif chosen and not set(taken) <= set(chosen):
                    self._contradict(name, f"it selects {', '.join(taken)}, and the fabric is on {', '.join(chosen)}")

    def _devices(self) -> None:
        if rule := self._given.get("NCCL_IB_HCA"):
            active = [port for port in self._found.all_ports if port.state == "ACTIVE"]
            taken = [f"{port.device}:{port.number}" for port in active if selects(rule, port.device, port.number)]
            ours = [port.name for port in self.ports]
            if set(taken) != set(ours):
                fact = f"it selects {', '.join(taken) or 'no active port'}, and this node's are {', '.join(ours)}"
                self._contradict("NCCL_IB_HCA", fact, "warning" if taken else self._severity)
            self.ports = [port for port in self.ports if port.name in taken] or self.ports
        if roce := [port for port in self.ports if port.link == "RoCE"]:
            self._gid(roce)
        self._set("NCCL_IB_HCA", "=" + ",".join(port.name for port in self.ports))
        for port in self.ports:
            gid = "" if port.gid_index is None else f"v2 GID {port.gid_index} for {port.address}"
            details = ", ".join(filter(None, (f"{port.link} {gid}".strip(), port.mode, port.rate)))
            self._find("rdma", "ok", f"{port.interface or 'This node'} has {port.name} ({details}).")

    def _gid(self, ports: list[Port]) -> None:
        """One index serves all of a process's NICs, so it is set only where NCCL cannot find them itself."""
        nccl = self._nccl or _SKIPS_UNREADABLE_GIDS
        gids = [self._found.gids[port.name] for port in ports]
        is_sparse = any(gid.follows_gap for gid in gids)
        must_pin = nccl < _CHOOSES_GID or (nccl < _SKIPS_UNREADABLE_GIDS and is_sparse)
        where = ", ".join(f"{port.gid_index} on {port.name}" for port in ports)
        if (given := self._given.get("NCCL_IB_GID_INDEX", "-1")) != "-1":
            if any(str(gid.index) != given for gid in gids):
                self._contradict("NCCL_IB_GID_INDEX", f"the RoCE v2 GID here is {where}")
            elif not must_pin:
                self._contradict(
                    "NCCL_IB_GID_INDEX", "this NCCL finds the index itself, and it may differ in a new pod"
                )
        elif must_pin:
            index = Counter(gid.index for gid in gids).most_common(1)[0][0]
            self._set("NCCL_IB_GID_INDEX", str(index), f"NCCL {dotted(nccl)} cannot find the GID ({where})")
            if dropped := [port for port in ports if port.gid_index != index]:
                self.ports = [port for port in self.ports if port not in dropped]
                message = f"NCCL {dotted(nccl)} needs one GID index for all ports, but it is {where}."
                fix = f"Only the ports with index {index} can be used. Upgrade to NCCL 2.26.2 or later to use all."
                self._find("rdma", "warning", message, fix)
        else:
            self._steer(ports)

    def _steer(self, ports: list[Port]) -> None:
        """NCCL takes any v2 GID of its address family, which on a port with several networks may be another's."""
        addresses = [ipaddress.ip_address(port.address) for port in ports]
        if all(address.version == 6 for address in addresses):
            self._set("NCCL_IB_ADDR_FAMILY", "AF_INET6", "the ports have only IPv6 addresses")
            return
        names = {port.name for port in ports}
        others = [
            gid.address
            for port in self._found.all_ports
            for gid in port.gids
            if f"{port.device}:{port.number}" in names and gid.interface not in self._found.interfaces
        ]
        if others := [address for address in others if address.version == 4]:
            subnet = ipaddress.ip_network(addresses[0])
            while subnet.prefixlen and not all(address in subnet for address in addresses):
                subnet = subnet.supernet()
            if not any(address in subnet for address in others):
                self._set("NCCL_IB_ADDR_RANGE", str(subnet))
            elif "NCCL_IB_ADDR_RANGE" not in self._given:
                message = f"The RDMA ports also carry {others[0]}, and NCCL may choose that address."
                self._find("rdma", "warning", message, "Set NCCL_IB_ADDR_RANGE in cluster.env to the fabric's subnet.")

    @property
    def _severity(self) -> Level:
        return "error" if self._network.rdma == "require" else "warning"

    def _mode(self) -> None:
        mode, given = self._network.rdma, self._given
        if mode == "off":
            self._set("NCCL_NET", "Socket", "network.rdma is off")
            self._set("NCCL_IB_DISABLE", "1")
            self._find("rdma", "ok", "network.rdma=off forces TCP.")
            return
        if self.ports or mode == "require":
            if given.get("NCCL_NET", "").lower() == "socket":
                self._contradict("NCCL_NET", "it turns RDMA off", self._severity)
            if given.get("NCCL_IB_DISABLE", "0") != "0" and not self.plugin:
                self._contradict("NCCL_IB_DISABLE", "it turns RDMA off", self._severity)
        if self.plugin:
            self._find("rdma", "ok", f"RDMA is left to the {self.plugin} plugin. NCCL's log will show if it was used.")
            return
        if mode == "require":
            self._set("NCCL_NET", "IB")
        if not self.ports:
            reason, fix = self._found.why_no_rdma()
            if mode == "require":
                self._find("rdma", "error", f"network.rdma is require, but {reason}.", fix)
            elif self._network.rdma_resource or any(finding.check == "rdma" for finding in self.findings):
                self._find("rdma", "warning", f"Falling back to TCP: {reason}.", fix)
            else:
                self._find("rdma", "ok", f"Traffic between nodes will use TCP: {reason}.")
