"""Reads from an NCCL or RCCL log what a rank really used, and puts all ranks' answers into words.

Only a channel line proves use. A device that was found, or a network that was chosen, does not.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainlane.workspace.observations import Finding, Survey, Transport, numbered

PATH_FIX = (
    "With RoCE, check that both ends use a v2 GID of the same network, that the fabric routes between their "
    "subnets, and that network.traffic_class matches the switches. network.rdma=off tries TCP instead."
)
MEMLOCK_FIX = (
    "Raise it on the host: LimitMEMLOCK=infinity for containerd or slurmd, or memlock=-1:-1 in CRI-O's "
    "default_ulimits. IPC_LOCK has no effect in a container that does not run as root."
)
SHM_FIX = "Mount a memory volume of 1Gi or more at /dev/shm (emptyDir with medium: Memory; --shm-size for Docker)."

_ENDS = 4 << 20  # of a long log, the start tells the transport and the end tells the errors
_CHANNEL = re.compile(r"\[(?:send|receive)\] via (?:COLL)?NET/([^/\n]+)/(\d+)(\S*)")
_TROUBLES = (
    (
        r"Got completion from peer (\S+?)(?:<\d+>)? with (?:status=|error )(?:\w+\()?12\b",
        "An RDMA transfer to {} was never answered (completion error 12): no RoCE path leads there, or it has died.",
        PATH_FIX,
    ),
    (
        r"ibv_modify_qp failed(?!.*retrying)",
        "NCCL could not connect a queue pair, which suggests a wrong GID.",
        PATH_FIX,
    ),
    (
        r"ibv_(?:reg_mr|create_cq|create_qp)\w* failed.*allocate memory",
        "The locked-memory limit is too low.",
        MEMLOCK_FIX,
    ),
    (r"(?:failed to extend|shared memory segment) /dev/shm/", "NCCL ran out of room in /dev/shm.", SHM_FIX),
    (
        r"network \S+ not found|Failed to initialize any NET plugin",
        "NCCL could not start the network that NCCL_NET names.",
        "Run `trainlane doctor`, and check that the image has the NIC's verbs provider or the network's plugin.",
    ),
)


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(_ENDS)
            file.seek(max(path.stat().st_size - _ENDS, len(start)))
            return (start + file.read()).decode(errors="replace")
    except OSError:
        return ""


def transport(log: str) -> Transport:
    chosen = re.findall(r"Using network (.+?)\s*$", log, re.MULTILINE)
    channels = _CHANNEL.findall(log)
    said_rank = re.search(r"\brank (\d+) n[rR]anks \d+", log)
    rank = int(said_rank[1]) if said_rank else None
    names = list(dict.fromkeys([name for name, _, _ in channels] or chosen))
    if not names:
        return Transport(kind="unavailable", rank=rank, why_unavailable="NCCL's log names no network")
    name = "Socket" if "Socket" in names else names[0]  # one channel over TCP sets the pace of all
    network, devices = _network(name, log)
    return Transport(
        kind="idle" if not channels else "tcp" if network.startswith("TCP") else "rdma",
        rank=rank,
        network=network,
        devices=sorted({devices[index] for used, index, _ in channels if used == name and index in devices}),
        channels=len(channels),
        gpudirect_channels=sum("/GDRDMA" in rest for _, _, rest in channels),
    )


def _network(name: str, log: str) -> tuple[str, dict[str, str]]:
    """A network's common name, and its devices by the numbers that channels give."""
    if name == "Socket":
        listed = " ".join(re.findall(r"NET/Socket : Using(.*)", log))
        return "TCP", dict(re.findall(r"\[(\d+)\]([^:\s]+)", listed))
    if provider := re.search(r"NET/OFI Selected [Pp]rovider is ([\w;]+)", log) if name[:2] != "IB" else None:
        is_tcp = provider[1].startswith(("tcp", "sockets"))
        return ("TCP (libfabric)" if is_tcp else f"libfabric ({provider[1]})"), {}
    if name[:2] != "IB":
        return name, {}
    found = re.findall(r"\[(\d+)\]([^:\s]+:\d+)[:\d]*/(\w+)", " ".join(re.findall(r"NET/IB : Using(.*)", log)))
    fused = re.findall(r"Made virtual device \[(\d+)\] name=(\S+)", log)
    links = {"RoCE" if link == "RoCE" else "InfiniBand" for _, _, link in found}
    return " and ".join(sorted(links)) or "IB verbs", dict(fused) | {index: device for index, device, _ in found}


def why_silent(environment: Mapping[str, str]) -> str:
    """Why NCCL will not log its channels under these variables, if it will not."""
    level, parts = environment.get("NCCL_DEBUG", ""), environment.get("NCCL_DEBUG_SUBSYS", "INIT").upper()
    if level.upper() not in ("INFO", "TRACE"):
        return f"NCCL_DEBUG is {level or 'not set'}"
    names = set(parts.lstrip("^").split(","))
    is_hidden = ({"INIT", "NET"} <= names or "ALL" in names) if parts[:1] == "^" else not names & {"INIT", "NET", "ALL"}
    return f"NCCL_DEBUG_SUBSYS is {parts}" if is_hidden else ""


def troubles(log: str) -> list[Finding]:
    return [
        Finding(check="transport", level="error", message=message.format(*match.groups()), fix=fix)
        for pattern, message, fix in _TROUBLES
        if (match := re.search(pattern, log))
    ]


def judge(transports: Sequence[Transport], mode: str, surveys: Sequence[Survey]) -> Finding:
    """Is this what `network.rdma` asked for, and what the nodes' hardware promised?"""
    _, message = summarize(transports)
    chose_tcp = [t for t in transports if t.network.startswith("TCP")]
    fix = "`trainlane doctor` shows what those ranks' nodes lack, and their NCCL logs say more."
    if chose_tcp and mode == "require":
        message = f"network.rdma is require, but {_who(chose_tcp, transports)} chose TCP. {message}"
        return Finding(check="transport", level="error", message=message, fix=fix)
    kinds = {t.kind for t in transports if not t.is_loopback}
    if "tcp" in kinds and ("rdma" in kinds or any(survey.expects_rdma for survey in surveys)):
        fix = f"That is a fallback from RDMA, which network.rdma=require would refuse. {fix}"
        return Finding(check="transport", level="warning", message=message, fix=fix)
    return Finding(check="transport", level="ok", message=message)


def summarize(transports: Sequence[Transport]) -> tuple[str, str]:
    """A headline of a few words, and the whole answer."""
    rdma, tcp, idle, unknown = ([t for t in transports if t.kind == k] for k in ("rdma", "tcp", "idle", "unavailable"))
    why = unknown[0].why_unavailable if unknown else "no rank got as far as a collective"
    if not (rdma or tcp or idle):
        return "Unavailable", f"The transport is unavailable: {why}."
    rest = f" For {_who(unknown, transports)} it is unavailable: {why}." if unknown else ""
    if not (rdma or tcp):
        return "Not exercised", f"The network was not exercised: no rank had a channel to another node.{rest}"
    if not rdma and all(t.is_loopback for t in tcp):
        return "TCP on loopback", "The nodes shared a machine and used TCP on loopback: the network was not exercised."
    parts = [f"{_who(group, transports)} used {_what(group)}" for group in (rdma, tcp) if group]
    text = ", but ".join(parts) + "."
    if idle:
        text += f" {_who(idle, transports).capitalize()} talked only inside a node."
    text = text[0].upper() + text[1:] + rest
    if rdma and tcp:
        return "Mixed RDMA and TCP", text
    if tcp:
        return "TCP" + (f" over {', '.join(_devices(tcp))}" if 0 < len(_devices(tcp)) < 3 else ""), text
    is_direct = all(t.gpudirect_channels == t.channels for t in rdma)
    return f"{rdma[0].network} with GPUDirect" if is_direct else rdma[0].network, text


def _who(group: Sequence[Transport], everyone: Sequence[Transport]) -> str:
    ranks = [t.rank for t in group if t.rank is not None]
    if len(group) == len(everyone):
        return "every rank"
    return numbered("rank", ranks) if len(ranks) == len(group) else f"{len(group)} of {len(everyone)} ranks"


def _devices(group: Sequence[Transport]) -> list[str]:
    return list(dict.fromkeys(device for t in group for device in t.devices))


def _what(group: Sequence[Transport]) -> str:
    devices = _devices(group)
    text = " and ".join(dict.fromkeys(t.network for t in group))
    text += f" over {', '.join(devices[:8])}{' and more' if len(devices) > 8 else ''}" if devices else ""
    if group[0].kind == "tcp":
        return text
    direct, channels = sum(t.gpudirect_channels for t in group), sum(t.channels for t in group)
    share = "" if direct in (0, channels) else f" on {direct} of {channels} channels"
    return f"{text} {'with' if direct else 'without'} GPUDirect{share}"
