"""Batch scripts. Every value in them is quoted; only `slurm.setup` is taken as code."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainlane import host
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.sections.slurm import parse_time
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import key_of

_WARNING_MARGIN = 30  # seconds, beyond the nodes' grace, for the keeper to requeue


@dataclass(frozen=True)
class SbatchScript:
    name: str
    options: list[str]
    body: str

    def __str__(self) -> str:
        return "\n".join(["#!/bin/bash", *(f"#SBATCH {_directive(option)}" for option in self.options), "", self.body])


def _directive(option: str) -> str:
    """sbatch reads these lines itself. It expands nothing, and unlike a shell it obeys backslashes within quotes."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _script(title: str, role: str, folder: Path, settings: Settings, options: Sequence[str], body: str) -> SbatchScript:
    if "\\" in str(folder) or not str(folder).isprintable():
        raise InputError(f"Slurm cannot write its log under {str(folder)!r}. Avoid backslashes and control characters.")
    slug = re.sub(r"[^A-Za-z0-9]+", "-", title)[:40].strip("-") or "run"
    name, slurm = f"{slug}-{role}-{key_of(str(folder))[:8]}", settings.slurm
    common = [
        f"--job-name={name}",
        f"--output={str(folder).replace('%', '%%')}/%j.log",
        "--open-mode=append",
        "--export=ALL",
        "--requeue",
        "--ntasks-per-node=1",
        *(f"--{key}={value}" for key, value in (("account", slurm.account), ("time", slurm.time)) if value),
    ]
    return SbatchScript(name, [*common, *options], body)


def for_sharding(folder: Path, settings: Settings, command: Sequence[str]) -> SbatchScript:
    slurm = settings.slurm
    options = [
        f"--partition={slurm.shard_partition}",
        "--nodes=1",
        f"--cpus-per-task={slurm.shard_cpus}",
        f"--mem={slurm.shard_cpus * 2000}M",
    ]
    return _script("trainlane", "shard", folder, settings, options, f"exec {shlex.join(command)}\n")


def for_nodes(run: RunFolder, stage: str, folder: Path, settings: Settings) -> SbatchScript:
    cluster, slurm = settings.cluster, settings.slurm
    if slurm.rank_cores and len(slurm.rank_cores) < cluster.processes:
        raise InputError(
            f"slurm.rank_cores has {len(slurm.rank_cores)} entries for {cluster.processes} processes on each node. "
            "Give one for each, or none."
        )
    cpus = math.ceil(cluster.node_cpus) if cluster.cpus or cluster.has_gpus else cluster.processes
    names_gpus = any(option.startswith(("--gres", "--gpus")) and "gpu" in option for option in slurm.options)
    options = [
        *([f"--partition={slurm.partition}"] if slurm.partition else []),
        f"--nodes={cluster.nodes}",
        f"--cpus-per-task={cpus}",
        *([f"--gpus-per-node={cluster.processes}"] if cluster.has_gpus and not names_gpus else []),
        *([f"--mem={math.ceil(cluster.memory / 2**20)}M"] if cluster.memory else []),
        f"--signal=B:USR1@{_warning_seconds(settings)}",
        *slurm.options,
    ]
    keeper = shlex.join(host.python("trainlane.launch.slurm", folder))
    lines = [
        "# Slurm starts the keeper. For each attempt, that runs this file again with the attempt's folder and a port.",
        f'if (($# == 0)); then exec {keeper} "$0"; fi',
        "trainlane_attempt=$1 trainlane_port=$2; shift 2",
        "set -e",
        *_preparation(settings),
        "",
        *_step(settings, run.workspace),
    ]
    return _script(run.name, stage, folder, settings, options, "\n".join(lines))


def _warning_seconds(settings: Settings) -> int:
    """Enough to save in, yet never so much that a short job is warned as soon as it starts."""
    limit = parse_time(settings.slurm.time or "0")
    return min(settings.cluster.grace_seconds + _WARNING_MARGIN, max(limit, 60) // 3 if limit else 65535, 65535)


def _preparation(settings: Settings) -> list[str]:
    slurm, lines = settings.slurm, []
    if slurm.module_paths or slurm.modules:
        lines.append("type module &>/dev/null || { set +e; . /etc/profile; set -e; }")
    lines += [f"module use {shlex.quote(path)}" for path in slurm.module_paths]
    lines += [f"module load {shlex.quote(name)}" for name in slurm.modules]
    if settings.cluster.accelerator == "amd":  # TMPDIR comes from the login node, and may well be shared
        lines += [
            "# MIOpen keeps SQLite files, which jobs and nodes that share them corrupt.",
            'export MIOPEN_USER_DB_PATH="/tmp/miopen-$UID-$SLURM_JOB_ID/db"',
            'export MIOPEN_CUSTOM_CACHE_DIR="/tmp/miopen-$UID-$SLURM_JOB_ID/cache"',
        ]
    return [*lines, *slurm.setup]


def _step(settings: Settings, workspace: Workspace) -> list[str]:
    cluster, slurm = settings.cluster, settings.slurm
    on_each_node = 'export PET_NODE_RANK=$SLURM_PROCID; exec "$@"'
    if cluster.accelerator == "amd":
        on_each_node = f'mkdir -p "$MIOPEN_USER_DB_PATH" "$MIOPEN_CUSTOM_CACHE_DIR"; {on_each_node}'
    python = slurm.python or ("python3" if cluster.image else sys.executable)
    variables = [f"{name}={value}" for name, value in cluster.env.items()]
    command = [
        f"exec srun --nodes={cluster.nodes} --ntasks={cluster.nodes} --ntasks-per-node=1 "
        '--cpus-per-task="$SLURM_CPUS_PER_TASK"',
        # Without the last two, a site's defaults could have one node's end kill another that is still saving.
        "--export=ALL --mpi=none --label --output=none --error=all --kill-on-bad-exit=0 --wait=0",
        f"bash -c {shlex.quote(on_each_node)} node",
        *(_container(settings, workspace) if cluster.image else []),
        *([shlex.join(["env", *variables])] if variables else []),
        shlex.join([_expanded(python), *host.python("trainlane.node")[1:]]) + ' "$trainlane_attempt"',
    ]
    return [
        *(["runtime=$(command -v apptainer || command -v singularity || echo apptainer)"] if cluster.image else []),
        'PET_MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)',
        "export PET_MASTER_ADDR PET_MASTER_PORT=$trainlane_port "
        f"PET_NNODES={cluster.nodes} PET_NPROC_PER_NODE={cluster.processes}",
        " \\\n  ".join(command),
        "",
    ]


def _expanded(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def image_of(settings: Settings) -> str:
    return _expanded(settings.cluster.image)


def _container(settings: Settings, workspace: Workspace) -> list[str]:
    """The workspace and the inputs outside it appear at the paths that they have here."""
    data, model = settings.data, settings.model
    inputs = [Path(text) for text in (*data.sources, data.eval_source, model.name, model.weights)]
    found = [next(filter(Path.exists, (path, *path.parents))) for path in inputs if path.is_absolute()]
    paths = [workspace.root, *(path for path in found if path != path.parent)]
    if odd := [path for path in paths if re.search(r'[,:"]', str(path))]:
        raise InputError(f"Apptainer cannot bind {odd[0]}. Use a path without commas, colons and double quotes.")
    binds = dict.fromkeys([*map(str, paths), *map(_expanded, settings.slurm.binds)])
    # Not --rocm: the devices are there without it, and it would put the host's ROCm before the image's.
    return [
        '"$runtime" exec' + (" --nv" if settings.cluster.accelerator == "nvidia" else ""),
        *(f"--bind {shlex.quote(bind)}" for bind in binds),
        shlex.quote(image_of(settings)),
    ]
