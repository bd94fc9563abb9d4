"""`torchrun ... -m trainlane.compat.resnet FLAGS`: the image training script's flags, on our own loop."""

import os
import sys
from pathlib import Path

from trainlane.client.display import shown_on_stderr
from trainlane.compat import flags, job, translate
from trainlane.errors import InputError
from trainlane.training import __main__ as rank
from trainlane.workspace import AttemptFolder


def main() -> int:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as our own nodes do
    given = flags.parse(sys.argv[1:])
    translation = translate.images(given)
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise InputError("Start this with torchrun, as in: torchrun --standalone -m trainlane.compat.resnet FLAGS")
    size, processes = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if size % processes:
        raise InputError("The nodes have different numbers of processes. Give each the same --nproc_per_node.")
    translation.values |= {"cluster.nodes": size // processes, "cluster.procs_per_node": processes}
    translation.settings()  # so that a typo is reported before anybody waits for the others
    output = Path(given.get("--output_dir", "."))
    drop_in = job.DropIn(translation, output, output)

    from trainlane.training.announce import from_first  # torch is slow to import

    attempt = AttemptFolder(Path(from_first("env://", drop_in.prepare)))
    job.check_shared(attempt, "--output_dir")
    with shown_on_stderr():
        code = job.exit_code(attempt, rank.main(attempt))
    if os.environ["RANK"] == "0":
        drop_in.conclude(attempt, code)
    return code


if __name__ == "__main__":
    job.command(main)
