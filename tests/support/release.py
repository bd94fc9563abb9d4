"""Makes the fixture of all that a user of a release may have, with whichever Trainlane is imported.

A release adds its own with `python -m tests.support.release tests/fixtures/release-N.tar.xz`. The archive holds:

    workspace/      the inputs, and the runs of `RUNS` that were made from them
    train.yaml      the compiled pipeline
    release.json    the runs' settings, the paths in the batch scripts, and what the release answered
    continued/      the models that the release reaches when it continues the unfinished runs
"""

import json
import os
import shutil
import socket
import sys
import tarfile
from pathlib import Path
from unittest import mock

from PIL import Image

import trainlane
from tests.support import mishaps, ranks, samples, steps, tiny_models
from tests.support.command import trainlane as command
from trainlane.pipelines import COMPILED
from trainlane.workspace import Workspace

# Checksums cover some files that name the workspace, so it is made at a path that says nothing about the machine.
PLACE = Path("/tmp/trainlane-release")
PYTHON = "/opt/trainlane/bin/python"

_IMAGES = [
    *("data.source=digits.tar.gz", "data.image_size=6", "data.augment=none", "model.name=mnist-cnn"),
    *("train.optimizer=sgd", "train.learning_rate=0.05", "train.global_batch_size=16"),
    *("train.eval_epochs=0", "train.save_epochs=0"),
]
_TEXT = ["data.source=rows", "model.name=base", "data.max_seq_length=48", "train.global_batch_size=4", "train.epochs=3"]
_GATE = ["gate.metric=loss", "gate.name=digits"]
_SLURM = ["cluster.launcher=slurm", "train.epochs=3"]
RUNS = {
    "first": ["quickstart", *_IMAGES, *_GATE, "train.epochs=1"],
    "second": ["quickstart", *_IMAGES, *_GATE, "train.epochs=3"],
    "lora": ["lora", *_TEXT, "gate.metric=perplexity", "gate.name=counting"],
    "script": ["quickstart", "data.source=notes", "data.kind=files", "data.classes=", "train.script=code/count.py"],
    "ddp": ["quickstart", *_IMAGES, "train.epochs=3", "cluster.nodes=2"],
    "fsdp": ["lora", *_TEXT, "train.parallelism=fsdp", "cluster.nodes=2"],
    "queued": ["quickstart", *_IMAGES, *_SLURM],
    "queued-sharding": ["quickstart", *_IMAGES, *_SLURM, "data.seed=1", "slurm.shard_partition=small"],
}
# Each is run in the workspace, with --json.
QUESTIONS = {
    "runs": ["runs"],
    "models": ["models"],
    "image": ["predict", "digits", "two.png"],
    "prompt": ["predict", "counting", "Count 3", "--max-tokens", "4"],
}

_SCRIPT = """\
import json
import os
from pathlib import Path

words = sum(len(path.read_text().split()) for path in Path(os.environ["TRAINLANE_DATASET"]).iterdir())
Path(os.environ["TRAINLANE_OUTPUT"], "words.txt").write_text(str(words))
Path(os.environ["TRAINLANE_METRICS"]).write_text(json.dumps({"words": words}))
"""


def fake_commands(folder, **scripts):
    """Gives a PATH on which these shell scripts hide any real commands of their names."""
    folder.mkdir(exist_ok=True)
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def _write_inputs(root):
    digits = samples.idx_folder(PLACE / "digits")
    samples.write(root, {"digits.tar.gz": samples.tar_bytes(samples.files_of(digits)), "code/count.py": _SCRIPT})
    samples.write(root / "notes", {"a.txt": "one two three", "b.txt": "four five"})
    Image.fromarray(samples.pictures(3)[0][2]).save(root / "two.png")
    tiny_models.counting(root / "rows")
    tiny_models.make(root / "base", hidden_size=32, intermediate_size=64)


def _anonymous(attempt, rank):
    socket.gethostname = lambda: "node"


def _run(space, name, *hooks, code=0):
    recipe, *overrides = RUNS[name]
    hook = mishaps.together(_anonymous, ranks.without_dropout, *hooks)
    return steps.run(space, name, *overrides, recipe=recipe, hook=hook, code=code)


def _stop(monitor, attempt):
    """As `trainlane stop` does."""
    attempt.run.stop_request.touch()
    mishaps.preempt(monitor, attempt)


def _queue(space, name):
    """The job stays in the queue, and the command that submitted it loses its terminal."""
    queue = PLACE / f"queue-{name}"
    path = fake_commands(
        PLACE / "bin",
        sbatch=f'cat >/dev/null; [[ $* == *--test-only* ]] || {{ echo "7|PENDING|Priority|small" >{queue}; echo 7; }}',
        squeue=f"if [[ -e {queue} ]]; then cat {queue}; kill -HUP $PPID; fi",
    )
    with (
        mock.patch.dict("os.environ", PATH=path),
        mock.patch.object(sys, "executable", PYTHON),
        mock.patch.object(os, "getuid", lambda: 1000),
    ):
        assert "No longer following Slurm job 7" in _run(space, name, code=1).said("error")


def _make(folder):
    space = Workspace.at(folder / "workspace")
    _write_inputs(space.root)
    for name in ("first", "second", "lora", "script"):
        _run(space, name)
    for name in ("ddp", "fsdp"):
        _run(space, name, mishaps.at_step(4, _stop), code=1)
    for name in ("queued", "queued-sharding"):
        _queue(space, name)
    shutil.copyfile(COMPILED, folder / "train.yaml")

    copy = Workspace.at(shutil.copytree(space.root, PLACE / "copy", symlinks=True))
    for name in ("ddp", "fsdp"):
        shutil.copytree(_run(copy, name).run.model, folder / "continued" / name)
    answers = {
        name: json.loads(command(*words, "--json", "--workspace", ".", cwd=space.root).stdout)
        for name, words in QUESTIONS.items()
    }
    facts = {"runs": RUNS, "workspace": str(space.root), "python": PYTHON, "questions": QUESTIONS, "answers": answers}
    (folder / "release.json").write_text(json.dumps(facts, indent=2))


def _pack(folder, target):
    """xz, unlike gzip, stores a published model and its run's copy once."""
    private = [str(Path(trainlane.__file__).parent), sys.prefix, str(Path.cwd())]
    for name, content in samples.files_of(folder).items():
        assert not any(text.encode() in content for text in private), f"{name} names a folder of this machine"

    def without_owner(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(target, "x:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=without_owner)


def main(target):
    PLACE.mkdir()
    try:
        with mock.patch.object(socket, "gethostname", lambda: "login"):
            _make(PLACE / "kept")
        _pack(PLACE / "kept", target)
    finally:
        shutil.rmtree(PLACE)
    print(f"made {target} with {trainlane.__file__}")


if __name__ == "__main__":
    from tests.support import release  # the ranks find their hooks by the module's name

    release.main(Path(sys.argv[1]))
