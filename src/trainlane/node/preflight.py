"""What a node can check by itself before its ranks start. The ranks check the rest, in `training.probe`."""

import os
import re
import resource
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainlane import console, host
from trainlane.node import gpus, libraries, toolchain
from trainlane.node.cgroup import Cgroup
from trainlane.node.discovery import Discovery
from trainlane.node.fabric import Fabric
from trainlane.node.sysfs import Sysfs, text
from trainlane.settings import Settings
from trainlane.workspace import nccl_log
from trainlane.workspace.layout import SHARED_HOST
from trainlane.workspace.observations import Finding, Level, Survey

_GIB = 1 << 30
_SHOWN = ("NCCL_", "RCCL_", "GLOO_")
_IMAGE_VARIABLES = ("TRAINLANE_IMAGE", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")


def survey(settings: Settings, folder: Path, environment: Mapping[str, str], sysfs: Sysfs, node: int = 0) -> Survey:
    """Its `environment` holds the fabric's variables as the ranks should get them, the user's among them."""
    began, cluster, network = time.monotonic(), settings.cluster, settings.network
    given = libraries.configured(environment) | {name: value for name, value in environment.items() if value}
    is_local = SHARED_HOST in environment
    # The local launcher's default. It stays unless interfaces are named, but contradicts nothing.
    loopback = given.pop("GLOO_SOCKET_IFNAME") if is_local and given.get("GLOO_SOCKET_IFNAME", "")[:2] == "lo" else ""
    found = Discovery(sysfs, network, is_pod=not is_local and cluster.may_run_in_pods)
    devices = [] if cluster.accelerator == "cpu" else gpus.find(sysfs)
    has_gpus = cluster.accelerator != "cpu" and (bool(devices) or host.has_gpu_driver())
    nccl = libraries.nccl_version(environment) if has_gpus or found.ports else None
    fabric = Fabric(found, network, given, nccl, slingshot=sysfs.has_slingshot())
    variables = {name: value for name, value in given.items() if name.startswith(_SHOWN)} | fabric.variables
    if loopback and not network.interfaces:
        variables["GLOO_SOCKET_IFNAME"] = loopback
    variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"} | variables

    # With a copy of another machine's sysfs, what this machine lacks is no proof of a fault there.
    grave: Level = "error" if sysfs.is_live else "warning"
    findings = [*_workspace(folder), *shared_memory(Path("/dev/shm")), _accelerators(settings, devices, grave)]
    if devices:  # left to itself, torch would fall back to the CPU
        findings += toolchain.driver(devices[0], environment, grave if cluster.has_gpus else "warning")
    findings += toolchain.compiler(settings, environment, has_gpus=bool(devices) or cluster.has_gpus)
    findings += fabric.findings
    if fabric.ports or fabric.plugin:
        findings += _rdma_needs(fabric, has_gpus, grave if network.rdma == "require" else "warning")
    if has_gpus and (why := nccl_log.why_silent(variables)):
        message, fix = f"{why}, so NCCL's log cannot prove the transport.", "Unset it: the log goes to a file."
        findings.append(Finding(check="transport", level="warning", message=message, fix=fix))

    versions = libraries.versions() | ({"nccl": libraries.dotted(nccl)} if nccl else {})
    name, limits = socket.gethostname(), Cgroup()
    return Survey(
        node=node,
        host=name,
        findings=[finding.model_copy(update={"node": node, "host": name}) for finding in findings],
        environment=dict(sorted(variables.items())),
        interfaces=found.interfaces,
        ports=fabric.ports,
        expects_rdma=has_gpus and bool(fabric.ports or fabric.plugin),
        gpus=[gpu.name for gpu in devices],
        cores=limits.cores(),
        memory_bytes=limits.memory_limit(),
        image=cluster.image or next(filter(None, map(environment.get, _IMAGE_VARIABLES)), ""),
        versions=versions | ({"driver": devices[0].driver} if devices and devices[0].driver else {}),
        seconds=time.monotonic() - began,
    )


def _workspace(folder: Path) -> Iterator[Finding]:
    folder = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"trainlane")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        message = f"UID {os.getuid()} cannot write to {folder}: {error.strerror}."
        fix = "Check the volume's free space, owner, mode and mount options."
        yield Finding(check="workspace", level="error", message=message, fix=fix)
        return
    yield Finding(check="workspace", level="ok", message="The workspace is writable.")
    if free < _GIB:
        message = f"The workspace has only {console.size(free)} free."
        yield Finding(check="space", level="warning", message=message, fix="Free space, or enlarge the volume.")
    else:
        yield Finding(check="space", level="ok", message=f"The workspace has {free / 1e9:,.0f} GB free.")


def shared_memory(folder: Path) -> Iterator[Finding]:
    if not folder.exists():
        return
    usage = shutil.disk_usage(folder)
    if usage.total < _GIB // 2 or usage.free < _GIB // 8:
        message = (
            f"/dev/shm holds only {usage.total >> 20:,} MiB, of which {usage.free >> 20:,} are free. "
            "NCCL and loader processes crash when it fills."
        )
        yield Finding(check="shm", level="warning", message=message, fix=nccl_log.SHM_FIX)
    else:
        yield Finding(check="shm", level="ok", message=f"/dev/shm holds {usage.total / _GIB:,.1f} GiB.")


def _accelerators(settings: Settings, devices: list[gpus.Gpu], grave: Level) -> Finding:
    wanted, needed = settings.cluster.accelerator, settings.cluster.procs_per_node or 1
    devices = [gpu for gpu in devices if wanted in ("auto", gpu.vendor)]
    if wanted in ("cpu", "auto") and not devices:
        return Finding(check="accelerators", level="ok", message="No GPU is in use.")
    if len(devices) >= needed:
        return Finding(check="accelerators", level="ok", message=f"{len(devices)} x {devices[0].name}.")
    is_sure = wanted != "auto" and (bool(devices) or not host.has_gpu_driver())  # else torch has the last word
    return Finding(
        check="accelerators",
        level=grave if is_sure else "warning",
        message=f"Found {console.count(len(devices), 'GPU')} for {console.count(needed, 'process', 'processes')}.",
        fix="Check cluster.accelerator, cluster.procs_per_node, the GPU driver and its device plugin.",
    )


def _rdma_needs(fabric: Fabric, has_gpus: bool, level: Level) -> Iterator[Finding]:
    if not has_gpus:
        message, fix = "On CPUs the ranks use gloo, which has only TCP.", "RDMA needs GPUs: set cluster.accelerator."
        yield Finding(check="rdma", level=level, message=message, fix=fix)
    if fabric.ports and not libraries.has_verbs():
        message, fix = "libibverbs is missing, so NCCL will find no RDMA device.", "Install rdma-core in the image."
        yield Finding(check="rdma", level=level, message=message, fix=fix)
    yield locked_memory(_raise_memlock(), text(Path("/proc/self/status")), level)


def _raise_memlock() -> int:
    """The ranks inherit the new limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    return hard


def locked_memory(limit: int, status: str, level: Level) -> Finding:
    capabilities = re.search(r"CapEff:\s*(\w+)", status)
    if limit == resource.RLIM_INFINITY:
        return Finding(check="memlock", level="ok", message="Locked memory is unlimited.")
    measured = f"Locked memory is limited to {limit / (1 << 20):,g} MiB"
    if capabilities and int(capabilities[1], 16) >> 14 & 1:
        return Finding(check="memlock", level="ok", message=f"{measured}, but IPC_LOCK is effective and lifts that.")
    if limit >= 4 * _GIB:
        return Finding(check="memlock", level="ok", message=f"Locked memory is limited to {limit // _GIB:,} GiB.")
    return Finding(
        check="memlock",
        level=level if limit < _GIB // 16 else "warning",
        message=f"{measured} and IPC_LOCK is not effective, so RDMA may fail to register its buffers.",
        fix=nccl_log.MEMLOCK_FIX,
    )
