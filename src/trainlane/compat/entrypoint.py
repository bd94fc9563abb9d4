"""`python -m trainlane.compat.entrypoint`: run once on each node, and configured by environment variables."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from trainlane.compat import job, nodes, translate
from trainlane.data.sources import hub
from trainlane.errors import InputError
from trainlane.node.supervisor import Supervisor
from trainlane.workspace import AttemptFolder
from trainlane.workspace.observations import Observations, Survey

_NO_TIMEOUT = 10**9


def _cached(name: str) -> str:
    """The folder of a model that HF_HOME already holds whole, so that a node without internet can use it."""
    from huggingface_hub import snapshot_download

    if hub.NAME.fullmatch(name) and not Path(name).is_dir():
        with contextlib.suppress(OSError):
            folder = Path(snapshot_download(name, local_files_only=True))
            if any(folder.glob("*.safetensors")) and any(folder.glob("tokenizer*")):
                return str(folder)
    return name


def _translation(output: Path) -> translate.Translation:
    given = translate.known_variables(os.environ)
    if "TRAINING_SCRIPT" in given and not Path(given["TRAINING_SCRIPT"]).is_file():
        raise InputError(
            f"TRAINING_SCRIPT is {given['TRAINING_SCRIPT']}, and there is no such file. Unset it to use our trainer."
        )
    made = translate.variables(given, str(output))
    values = made.values
    for key, name in (("cluster.nodes", "PET_NNODES"), ("cluster.procs_per_node", "PET_NPROC_PER_NODE")):
        if os.environ.get(name, "").isdigit():
            values.setdefault(key, os.environ[name])
    if "HF_HOME" in os.environ and "MODEL_NAME_OR_PATH" in given and "TRAINING_SCRIPT" not in given:
        values["model.name"] = _cached(values["model.name"])
    values["cluster.launcher"] = "pytorchjob" if "KUBERNETES_SERVICE_HOST" in os.environ else "local"
    values["cluster.lease_seconds"] = _NO_TIMEOUT  # nobody follows this job
    return made


def _port() -> int:
    text = os.environ.get("MASTER_PORT") or os.environ.get("PET_MASTER_PORT") or "23456"
    if not text.isdigit() or not 0 < int(text) < 65536:
        raise InputError(f"MASTER_PORT is '{text}', but should be a port's number, such as 23456.")
    return int(text)


def _copy_hardware_logs(attempt: AttemptFolder, node: int, output: Path) -> None:
    files = Observations(attempt)
    if survey := Survey.peek(files.survey(node)):
        for path in (files.hwstat(survey.label), files.storage_log(survey.label)):
            with contextlib.suppress(OSError):  # a lost log must not fail the job
                output.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, output / path.name)


def main() -> int:
    if sys.argv[1:]:
        usage = "usage: python -m trainlane.compat.entrypoint\nIt reads environment variables; see docs/migrating.md."
        if sys.argv[1] not in ("-h", "--help"):
            raise InputError("This command takes no arguments.", *usage.splitlines())
        print(usage)
        return 0
    output = Path(os.environ.get("OUTPUT_DIR") or ".").absolute()
    shared = Path(os.environ.get("SHARED_PATH") or output)
    translation, port = _translation(output), _port()
    settings = translation.settings()
    cluster, drop_in = settings.cluster, job.DropIn(translation, output, shared)
    with nodes.place(cluster.nodes, shared / f".trainlane-{port}", settings.network.interfaces) as (node, address):
        if cluster.nodes == 1:
            attempt = AttemptFolder(Path(drop_in.prepare()))
        else:
            from trainlane.training.announce import from_first  # torch is slow to import

            print(f"node {node} of {cluster.nodes}; the first is at {address}:{port}", file=sys.stderr)
            meeting = f"tcp://{address}:{port}?rank={node}&world_size={cluster.nodes}"
            attempt = AttemptFolder(Path(from_first(meeting, drop_in.prepare)))
        job.check_shared(attempt, "SHARED_PATH")
        places = {"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": node}
        sizes = {"NNODES": cluster.nodes, "NPROC_PER_NODE": cluster.processes}
        os.environ.update({f"PET_{name}": str(value) for name, value in (places | sizes).items()})
        code = job.exit_code(attempt, Supervisor(attempt).run())
        _copy_hardware_logs(attempt, node, output)
        if node == 0:
            drop_in.conclude(attempt, code)
    return code


if __name__ == "__main__":
    job.command(main)
