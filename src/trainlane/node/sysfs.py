"""Network interfaces and RDMA ports as the kernel shows them."""

import contextlib
import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

SYS = Path("/sys")
Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def text(path: Path) -> str:
    """Empty for what cannot be read: the attributes of another pod's GID raise EINVAL."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def names_in(folder: Path) -> list[str]:
    """In rail order, which puts net2 before net10."""
    with contextlib.suppress(OSError):
        return sorted((path.name for path in folder.iterdir()), key=_natural)
    return []


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


@dataclass(frozen=True)
class Interface:
    name: str
    is_up: bool
    addresses: list[Address] | None  # None when only a copy of sysfs is known, as that holds none
    devices: list[str]  # the RDMA devices on its PCI function
    mode: str


@dataclass(frozen=True)
class Gid:
    """A routable RoCE v2 entry."""

    index: int
    interface: str
    address: Address
    follows_gap: bool


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: int
    state: str
    link_layer: str
    rate: str
    gids: list[Gid]
    owners: set[str]  # the interfaces that have entries of any kind


class Sysfs:
    def __init__(self, root: Path = SYS) -> None:
        self.root = root
        self.is_live = root.resolve() == SYS

    def interfaces(self) -> dict[str, Interface]:
        net = self.root / "class/net"
        if self.is_live:  # the kernel's own list, since /sys may belong to another network namespace
            addresses, states = live_addresses(), psutil.net_if_stats()
            ups = {name: states[name].isup for name in sorted(states, key=_natural)}
        else:
            ups = {name: "down" not in text(net / name / "operstate") for name in names_in(net)}
        found = {}
        for name, is_up in ups.items():
            device = net / name / "device"
            mode = "SR-IOV" if os.path.lexists(device / "physfn") else "host-device" if device.exists() else "macvlan"
            known = addresses.get(name, []) if self.is_live else None
            found[name] = Interface(name, is_up, known, names_in(device / "infiniband"), mode)
        return found

    def primary(self) -> str:
        """The interface of the default route."""
        routes = text(Path("/proc/net/route")) if self.is_live else ""
        return next(iter(re.findall(r"(?m)^(\S+)\s+00000000\s", routes)), "eth0")

    def ports(self) -> list[RdmaPort]:
        devices = self.root / "class/infiniband"
        return [
            _port(device, devices / device / "ports" / number)
            for device in names_in(devices)
            for number in names_in(devices / device / "ports")
            if number.isdigit()
        ]

    def has_slingshot(self) -> bool:
        return bool(names_in(self.root / "class/cxi"))

    def why_closed(self, device: str) -> str:
        """Being shown a device does not mean being granted it. A copy of sysfs is judged by what comes with it."""
        verbs, nodes = self.root / "class/infiniband_verbs", self.root.parent / "dev/infiniband"
        if not self.is_live and not verbs.exists():
            return ""
        name = next((name for name in names_in(verbs) if text(verbs / name / "ibdev") == device), None)
        if name is None:
            return "has no uverbs node"
        try:
            if self.is_live or nodes.exists():
                os.close(os.open(nodes / name, os.O_RDWR))
        except OSError as error:
            return f"cannot be opened (/dev/infiniband/{name}: {error.strerror})"
        return ""


def live_addresses() -> dict[str, list[Address]]:
    """Each interface's addresses, less the link-local ones."""
    found: dict[str, list[Address]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address.partition("%")[0])
                if not (address.version == 6 and address.is_link_local):
                    found.setdefault(name.partition(":")[0], []).append(address)
    return found


def _port(device: str, folder: Path) -> RdmaPort:
    gids, owners, seen = [], set(), 0
    for index in (int(name) for name in names_in(folder / "gids") if name.isdigit()):
        try:
            gid = ipaddress.IPv6Address(text(folder / f"gids/{index}"))
        except ValueError:
            continue
        owner = "" if gid.is_unspecified else text(folder / f"gid_attrs/ndevs/{index}")
        if not owner:
            continue
        owners.add(owner)
        if text(folder / f"gid_attrs/types/{index}") == "RoCE v2" and (gid.ipv4_mapped or not gid.is_link_local):
            gids.append(Gid(index, owner, gid.ipv4_mapped or gid, follows_gap=seen < index))
        seen += 1
    state = text(folder / "state").rpartition(" ")[2]
    return RdmaPort(device, int(folder.name), state, text(folder / "link_layer"), text(folder / "rate"), gids, owners)
