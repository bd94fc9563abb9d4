"""Gives a node's ranks one cache for shards, which `data.shards.cache` fills as they read.

Its file has no name, so the kernel frees it with the node's last process, even after SIGKILL.
"""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainlane.data.shards import cache, disks
from trainlane.settings.fields import parse_size
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace.observations import CACHE_VARIABLE

_LIMIT_VARIABLE = "TRAINLANE_STORAGE_LIMIT"  # a pod's, in bytes, from the downward API
_LEAST_SPARE = 2 << 30  # for logs, compilers' caches and a script's own files
# The shares of the disk that are free when the cache stops growing, and when it gives all back. By default the
# kubelet evicts pods at 15% of the disk that holds images, which is often the same one.
_FREE_IN_POD, _FREE_ELSEWHERE = (0.2, 0.17), (0.05, 0.025)
_WATCH_SECONDS = 2


def _sizes(value: Any) -> Iterator[int]:
    """The `sizeLimit` of every emptyDir on disk in a part of a pod."""
    if isinstance(value, dict):
        if value.get("sizeLimit") and not value.get("medium"):
            with contextlib.suppress(ValueError):
                yield int(parse_size(value["sizeLimit"]))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _sizes(item)


def _limit(cluster: Cluster, folder: Path, environment: Mapping[str, str]) -> int:
    """What a pod may keep in the folder without being evicted."""
    above = [path for path in cluster.volumes if folder.is_relative_to(path)]
    volume = cluster.volumes[max(above, key=len)] if above else {"emptyDir": {}}
    if "emptyDir" not in volume:  # a PVC or a host's folder is not ephemeral storage
        return sys.maxsize
    limits = list(_sizes([volume, cluster.pod_patch]))
    if (given := environment.get(_LIMIT_VARIABLE, "")).isdigit() and int(given):
        limits.append(int(given))
    return min((limit - max(limit // 10, _LEAST_SPARE) for limit in limits), default=sys.maxsize)


def _create(folders: list[str], stack: contextlib.ExitStack) -> tuple[Path, int] | None:
    """In the first that is on a local disk. Slurm passes on the login node's TMPDIR, which may be shared or absent."""
    for folder in (Path(name).absolute() for name in folders if name):
        with contextlib.suppress(OSError):
            if disks.kind(folder) == "local":
                return folder, stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0)).fileno()
    return None


def _watch(table: int, data: int, least_free: int, ended: threading.Event) -> None:
    """Others may fill the disk after us, and need it more."""
    while not ended.wait(_WATCH_SECONDS):
        with contextlib.suppress(OSError):
            if os.fstat(data).st_size and disks.free_bytes(data) < least_free:
                cache.set_state(table, "full")
                os.ftruncate(data, 0)


@contextlib.contextmanager
def provided(cluster: Cluster, environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yields the environment variables to add."""
    named = environment.get(CACHE_VARIABLE, "")
    is_off = named.lower() in ("off", "false", "no", "0")
    if sys.platform != "linux":
        yield {}
        return
    with contextlib.ExitStack() as stack:
        usual = [environment.get("SLURM_TMPDIR", ""), environment.get("TMPDIR", ""), "/tmp", "/var/tmp"]
        if named and not is_off:
            with contextlib.suppress(OSError):
                Path(named).mkdir(parents=True, exist_ok=True)
        created = None if is_off else _create([named] if named else usual, stack)
        table = cache.new_table("on" if created else "off" if is_off else "no disk")
        stack.callback(os.close, table)
        ours = f"/proc/{Path('/proc/self').readlink()}/fd"  # /proc may be that of another PID namespace
        handle = cache.Handle(
            table=f"{ours}/{table}", table_inode=os.fstat(table).st_ino, named="" if is_off else named
        )
        if created:
            folder, data = created
            shares = _FREE_IN_POD if "KUBERNETES_SERVICE_HOST" in environment else _FREE_ELSEWHERE
            spare, least_free = (int(share * disks.total_bytes(data)) for share in shares)
            handle.data, handle.spare_bytes = f"{ours}/{data}", max(spare, least_free + _LEAST_SPARE)
            handle.limit_bytes = _limit(cluster, folder, environment)
            ended = threading.Event()
            watcher = threading.Thread(target=_watch, args=(table, data, least_free, ended), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(ended.set)
        yield {cache.HANDLE_VARIABLE: handle.model_dump_json()}
