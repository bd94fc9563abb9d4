"""The program that `trainlane import` finds in a shell script is the one that bash starts."""

import json
import shutil
import subprocess

import pytest

from trainlane.compat import manifest
from trainlane.settings import load

GIVEN = {"FLAGS": "--a  1", "EMPTY": "", "NAME": "x y"}


def imported(tmp_path, script):
    env = [{"name": name, "value": value} for name, value in GIVEN.items()]
    container = {"name": "pytorch", "command": ["bash", "-euo", "pipefail", "-c", script], "env": env}
    worker = {"template": {"spec": {"containers": [container]}}}
    job = {"kind": "PyTorchJob", "spec": {"pytorchReplicaSpecs": {"Worker": worker}}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    made = manifest.convert(tmp_path / "job.yaml")
    return load(made.recipe), "\n".join(made.notes)


@pytest.mark.parametrize(
    "script",
    [
        'torchrun /a.py $FLAGS "$FLAGS" \'$FLAGS\' $EMPTY "$EMPTY" pre$NAME.post \\$NAME "a\\"b\\n"',
        "torchrun /a.py --lr 0.10 \\\n  --sep ';' --tag a#b # and a comment, with ' in it",
        'LOCAL=1\nexport SEEN="$NAME/$LOCAL"\ntorchrun /a.py ${LOCAL} ${UNSET:-3} ${EMPTY:-4} ${EMPTY-5}\n'
        "export SEEN=late",
        "SEEN=1 NAME=z torchrun /a.py $NAME > /dev/null 2>&1",
        "SEEN=a; export SEEN; NAME=changed; exec torchrun /a.py",
        ": <<'END'\ntorchrun /b.py isn't run\nEND\ntorchrun /a.py\n: <<-END\n\ttorchrun /c.py\n\tEND",
        'X=$(echo "a;b" | (read y)); torchrun /a.py 2 && python /upload.py',
        "echo torchrun /b.py; if false; then export SEEN=1; fi; torchrun /a.py '{\"a\": 1}'",
    ],
)
def test_the_arguments_and_variables_are_those_that_bash_gives(tmp_path, script):
    (stub := tmp_path / "torchrun").write_text('#!/bin/sh\nprintf "%s\\0" "${SEEN-unset}" "$NAME" "$@" > seen\n')
    stub.chmod(0o755)
    env = {"PATH": str(tmp_path), **GIVEN}
    subprocess.run([shutil.which("bash"), "-c", script], env=env, cwd=tmp_path, capture_output=True, check=False)
    settings, _ = imported(tmp_path, script)
    ours = [settings.cluster.env.get("SEEN", "unset"), settings.cluster.env["NAME"], *settings.train.script]
    assert ours == (tmp_path / "seen").read_text().split("\0")[:-1]


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("export PATH=/opt:$PATH; python /a.py", "`export PATH=/opt:$PATH`: left out"),
        ("export MASTER_PORT=1; python /a.py", "env.MASTER_PORT: left out"),
        ("[ -d /x ] && export A=1; python /a.py", "`export A=1`: left out"),
        ("python /a.py < in.txt > out.txt", "`< in.txt`, `> out.txt`: left out"),
        ("python /a.py $RANK `date` $FLAGS/*.json ~/a", "`$RANK`, ``date``, `*`, `~` in the program's"),
        ("A=1; A=$(nproc); python /a.py $A", "`$A` in the program's"),
        ("python /a.py ${EPOCHS:-3}", "${EPOCHS:-3}: the default is taken"),
        ("python /prepare.py && torchrun /a.py && python /score.py", "`python /prepare.py`, `python /score.py`"),
        ("python /a.py 'open", "cannot be read from `'open` on"),
        ("mpirun -n 2 python /a.py", "`mpirun -n 2` before the program: left out"),
        ("pip install deepspeed torch; wget example -O /a.py", "does not show which Python program"),
        ("bash /run.sh --epochs 3", "`bash /run.sh --epochs 3`: left out"),
    ],
)
def test_what_only_a_shell_could_do_is_listed(tmp_path, script, said):
    assert said in imported(tmp_path, script)[1]


def test_cd_sets_the_working_folder(tmp_path):
    settings, _ = imported(tmp_path, "cd /app && cd src || exit\npython ../fit.py\ncd /elsewhere")
    assert settings.train.script == ["/app/fit.py"]
    assert settings.cluster.pod_patch["spec"]["containers"][0]["workingDir"] == "/app/src"
