"""Folders that stand for /sys on nodes with RDMA, laid out as the kernel's ABI documents say."""

import ipaddress
from pathlib import Path

V1, V2 = "IB/RoCE v1", "RoCE v2"


def _put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


class Tree:
    def __init__(self, folder):
        self.root = Path(folder) / "sys"
        self.interface("lo")
        self.interface("eth0")

    def interface(self, name, device=None, *, virtual_function=True, state="up"):
        """Without `device` it has no PCI link, like a macvlan."""
        folder = self.root / "class/net" / name
        _put(folder / "operstate", state)
        if device:
            (folder / "device/infiniband" / device).mkdir(parents=True)
            if virtual_function:
                (folder / "device/physfn").mkdir()
        return self

    def port(self, device):
        return self.root / "class/infiniband" / device / "ports/1"

    def device(self, name, *, link="Ethernet", state="4: ACTIVE", granted=True):
        """Its table starts empty. Reading an empty slot's attributes raises, as it does in the kernel."""
        port = self.port(name)
        for file, text in (("state", state), ("link_layer", link), ("rate", "200 Gb/sec (2X NDR)")):
            _put(port / file, text)
        for index in range(12):
            _put(port / f"gids/{index}", ipaddress.IPv6Address(0).exploded)
            for attribute in ("types", "ndevs"):
                (port / f"gid_attrs/{attribute}/{index}").mkdir(parents=True)
        verbs = f"uverbs{len(list(self.root.glob('class/infiniband/*'))) - 1}"
        _put(self.root / "class/infiniband_verbs" / verbs / "ibdev", name)
        _put(self.root.parent / "dev/infiniband" / (verbs if granted else "rdma_cm"), "")
        return self

    def gids(self, device, owner, address, first=0):
        """The four entries of an interface: link-local and its address, each as v1 and v2."""
        routable = address if ":" in address else f"::ffff:{address}"
        entries = [(gid, kind) for gid in ("fe80::ac0:ebff:fe01:2", routable) for kind in (V1, V2)]
        for index, (gid, kind) in enumerate(entries, first):
            _put(self.port(device) / f"gids/{index}", ipaddress.IPv6Address(gid).packed.hex(":", 2))
            for attribute, text in (("types", kind), ("ndevs", owner)):
                (path := self.port(device) / f"gid_attrs/{attribute}/{index}").rmdir()
                _put(path, text)
        return self

    def roce(self, interface, device, address, *, mode="SR-IOV", first=0, **port):
        self.interface(interface, None if mode == "macvlan" else device, virtual_function=mode == "SR-IOV")
        return self.device(device, **port).gids(device, interface, address, first)

    def counters(self, device, **values):
        for name, value in values.items():
            _put(self.port(device) / ("counters" if name.startswith("port_") else "hw_counters") / name, value)
        return self

    def files(self, values):
        for name, text in values.items():
            _put(self.root / name, text)
        return self
