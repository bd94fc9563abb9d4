"""The Slurm launcher without Slurm: scripts are run by a real bash, and Slurm's commands are fakes on PATH.

tests/slurm has the same code against the real thing.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlane import client
from trainlane.errors import InputError, Interrupted, RunConflict, TrainlaneError
from trainlane.launch.slurm import batch, keeper, launcher, script, steps
from trainlane.launch.slurm.batch import Ending, Submission
from trainlane.settings import load
from trainlane.settings.sections.slurm import parse_time
from trainlane.workspace import Workspace
from trainlane.workspace.records import Plan

AWKWARD = "a 'b' \"c\" $(touch x) `touch x` $HOME; * #d"
PRINT_ARGUMENTS = 'printf "%s\\0" "${0##*/}" "$@"; printf "\\n"'


def on_slurm(*overrides):
    return load("quickstart", ["cluster.launcher=slurm", *overrides])


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """`tools(name=script)` puts commands on PATH. The real ones are always hidden."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def add(**scripts):
        for name, text in scripts.items():
            (folder / name).write_text(f"#!/bin/bash\n{text}\n")
            (folder / name).chmod(0o755)

    add(**dict.fromkeys(("sbatch", "squeue", "scancel", "scontrol", "srun"), "exit 0"))
    return add


@pytest.fixture
def job(space, tools):
    """A run's job 7, as a command that has gone left it."""
    job = launcher.job_of(space.run("run"))
    job.folder.mkdir(parents=True)
    Submission(name="name", uid=0, id="7").save(space.run("run").submission)
    return job


def test_every_value_reaches_its_command_unchanged(tmp_path, tools):
    tools(module=PRINT_ARGUMENTS, apptainer=PRINT_ARGUMENTS, scontrol="echo n1; echo n2")
    tools(srun='while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=1 exec "$@"')
    names = ("slurm.module_paths", "slurm.python", "slurm.binds", "cluster.image", "cluster.env.A")
    values = dict.fromkeys(names, f"{AWKWARD}\n\\") | {"slurm.modules": [AWKWARD], "cluster.launcher": "slurm"}
    root = tmp_path / AWKWARD.replace('"', "")
    (tmp_path / "job.sh").write_text(client.render("quickstart", values, workspace=root, name=AWKWARD))
    said = subprocess.check_output(["bash", "job.sh", AWKWARD, "1234"], cwd=tmp_path, text=True)
    value = values["slurm.python"]
    node = [value, "env", f"A={value}", value, "-P", "-u", "-m", "trainlane.node", AWKWARD]
    assert [call.split("\0") for call in said.split("\0\n")[:-1]] == [
        ["module", "use", value],
        ["module", "load", AWKWARD],
        ["apptainer", "exec", "--bind", str(root), "--bind", value, *node],
    ]
    assert not (tmp_path / "x").exists()


@given(st.text(st.sampled_from("ab '\"\\#$%=é"), min_size=1))
def test_a_directive_is_one_argument_to_sbatch(value):
    settings = on_slurm().replace(slurm={"account": value})
    text = str(script.for_nodes(Workspace(Path("/w")).run("run"), "train", Path("/w"), settings))
    (line,) = re.findall(r"^#SBATCH --account=(.*)$", text, re.MULTILINE)
    # As sbatch reads it: a backslash protects the next character, even within quotes.
    assert re.fullmatch(r'"(\\.|[^"\\])*"|[^\s"\'\\#]+', line)
    assert re.sub(r'\\(.)|"', r"\1", line) == value


def test_the_lumi_recipe_asks_for_whole_nodes():
    text = client.render("lumi-resnet50", ["slurm.account=project_1"], workspace="/scratch/100%", name="first")
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)$", text, re.MULTILINE))
    wanted = {"account": "project_1", "partition": "standard-g", "nodes": "2", "gpus-per-node": "8"}
    wanted |= {"cpus-per-task": "56", "ntasks-per-node": "1", "mem": "491520M", "signal": "B:USR1@150"}
    assert asked.items() >= wanted.items() and asked["output"] == "/scratch/100%%/runs/first/logs/slurm/%j.log"
    for name in ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"):
        assert f'{name}="/tmp/miopen-$UID-$SLURM_JOB_ID/' in text
    assert "CXI_FORK_SAFE=1" in text and "--rocm" not in text


def test_nothing_is_asked_for_that_the_settings_do_not():
    text = client.render("quickstart", ["cluster.launcher=slurm"])
    assert not re.search(r"--(mem|gpus|account|partition|time)|module|runtime|MIOPEN", text)
    typed = client.render(
        "quickstart", "cluster.launcher=slurm cluster.accelerator=nvidia slurm.options=--gres=gpu:a100:1"
    )
    assert "--gres=gpu:a100:1" in typed and "--gpus-per-node" not in typed


def test_a_short_job_is_not_warned_as_it_starts():
    assert "--signal=B:USR1@100\n" in client.render("quickstart", ["cluster.launcher=slurm", "slurm.time=5"])
    times = {"90": 5400, "1:30": 90, "12:00:00": 43200, "2-0": 172800, "1-1:30": 91800, "1-0:0:1": 86401}
    assert {text: parse_time(text) for text in times} == times


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.time=2h", "such as 90"),
        ('slurm.account="a\\ntouch x"', "no line break"),
        ("slurm.options=--qos high", "one long option"),
        ("slurm.options=--no-requeue", "for Trainlane to set"),
        ("slurm.rank_cores=7-1", "a range of cores"),
        ("slurm.rank_cores=1-7", "1 entries for 8 processes"),
    ],
)
def test_bad_settings_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        client.render("lumi-resnet50", [override])


def test_paths_that_slurm_or_apptainer_would_misread_are_refused(space, tools):
    with pytest.raises(InputError, match="Avoid backslashes"):
        client.render("lumi-resnet50", name="a\\b")
    with pytest.raises(InputError, match="cannot bind /a:b"):
        client.render("lumi-resnet50", workspace="/a:b")
    with pytest.raises(InputError, match=r"missing\.sif, and there is no such file"):
        launcher.SlurmLauncher().resolve(on_slurm("cluster.image=missing.sif"), space.run("run"))


def test_a_machine_without_slurm_says_so(space, monkeypatch):
    monkeypatch.setenv("PATH", str(space.root))
    with pytest.raises(InputError, match="sbatch is not on PATH"):
        launcher.SlurmLauncher().resolve(on_slurm(), space.run("run"))


def test_srun_tells_which_nodes_failed_and_how():
    output = (
        "Loading modules\n 1: no such file\nsrun: error: n[1-2,4]: tasks 0-1,3: Exited with exit code 1\n"
        "srun: error: n3: task 2: Out Of Memory\nsrun: error: n11: task 10: Killed\n"
    )
    ended = {node: status.failure and status.failure.cause for node, status in steps.ended_nodes(output).items()}
    assert ended == {0: None, 1: None, 3: None, 2: "host-memory", 10: "lost"}
    assert steps.output_of(output, 1) == "no such file" and steps.output_of(output, 0).startswith("Loading modules\ns")


def test_a_submission_whose_answer_was_lost_is_not_made_twice(space, tools, tmp_path):
    sent = tmp_path / "sent"
    tools(sbatch=f"echo once >>{sent}; echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1")
    tools(squeue=f"echo '5|COMPLETED|None'; if [ -e {sent} ]; then echo '8|PENDING|Priority'; fi")
    job = launcher.job_of(space.run("run"))
    job.folder.mkdir(parents=True)
    job.submit(script.for_sharding(job.folder, on_slurm(), ["true"]))
    assert job.id == "8" and sent.read_text() == "once\n"


@pytest.mark.parametrize(
    ("state", "ending", "kind", "message"),
    [
        ("", Ending(exit_code=2, message="a bad file"), InputError, "a bad file"),
        ("TIMEOUT", Ending(exit_code=1, was_stopped=True), TrainlaneError, "reached its time limit"),
        ("OUT_OF_MEMORY", None, TrainlaneError, "Raise cluster.memory"),
        ("CANCELLED", None, Interrupted, "job 7 was cancelled. Again."),
        ("FAILED", None, TrainlaneError, "last line is: No module named trainlane"),
    ],
)
def test_an_end_is_explained_without_accounting(job, tools, monkeypatch, state, ending, kind, message):
    monkeypatch.setattr(batch, "_LATE_FILE_SECONDS", 0)
    tools(squeue=f"echo '7|{state}|None'")
    job.log.write_text("starting\nNo module named trainlane\n")
    if ending:
        ending.save(job.folder / "ending.json")
    with pytest.raises(kind, match=message):
        job.follow("Again.", 0)
    assert not job.id


def test_a_success_is_collected_after_slurm_has_forgotten_it(job, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(os, "umask", int)
    with job.inside():
        job.log.write_text("[trainlane note] trained\n")
    assert job.attach()
    job.follow("", 0)
    assert "trained" in capsys.readouterr().out and not job.attach()


def test_a_job_that_the_run_no_longer_names_does_nothing(job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    monkeypatch.setattr(os, "umask", int)
    with pytest.raises(SystemExit, match="does not name this job"), job.inside():
        pytest.fail("it ran")


@pytest.mark.parametrize(
    "reason", ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxCpuPerJobLimit", "QOSMaxMemoryPerNode"]
)
def test_a_job_that_would_wait_for_ever_is_cancelled(job, tools, tmp_path, reason):
    tools(scancel=f'echo "$@" >{tmp_path}/cancelled')
    tools(squeue=f"[ -e {tmp_path}/cancelled ] || echo '7|PENDING|{reason}'")
    with pytest.raises(InputError, match="would never start"):
        job.follow("", 0)
    assert (tmp_path / "cancelled").read_text() == "7\n"


def test_a_job_that_may_fit_another_of_its_partitions_is_left_to_wait(job, tools, tmp_path, monkeypatch):
    monkeypatch.setattr("trainlane.launch.slurm.batch._LATE_FILE_SECONDS", 0)
    tools(scancel=f"touch {tmp_path}/cancelled")
    seen = tmp_path / "seen"
    tools(
        squeue=f"[ -e {seen} ] && echo '7|FAILED|None' || echo '7|PENDING|PartitionTimeLimit|a,b normal'; touch {seen}"
    )
    with pytest.raises(TrainlaneError) as caught:
        job.follow("", 0)
    assert "never start" not in str(caught.value) and not (tmp_path / "cancelled").exists()


def test_other_settings_wait_for_the_job_and_then_hear_of_its_failure(job, space, tools, capsys):
    run = space.run("run")
    run.plan.parent.mkdir()
    Plan(owner="", settings=on_slurm().model_dump(mode="json")).save(run.plan)
    tools(squeue="echo '7|RUNNING|None'")
    launcher.SlurmLauncher().admit(run, on_slurm())
    with pytest.raises(RunConflict, match="still has Slurm job 7"):
        launcher.SlurmLauncher().admit(run, on_slurm("train.learning_rate=1"))
    tools(squeue="")
    Ending(exit_code=1, message="The disk is full.").save(job.folder / "ending.json")
    launcher.SlurmLauncher().admit(run, on_slurm("train.learning_rate=1"))
    assert "failed while nobody followed it: The disk is full." in capsys.readouterr().out and not job.id


def test_requeueing_ends_when_it_leads_nowhere(job):
    for has_saved in (False, False, True, False, False):
        keeper.count_allocation(job, has_saved=has_saved)
    with pytest.raises(TrainlaneError, match="3 allocations in a row"):
        keeper.count_allocation(job, has_saved=False)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_a_rank_is_bound_only_to_cores_that_the_job_has():
    cores = sorted(os.sched_getaffinity(0))
    program = (
        "import os, sys; from trainlane.settings import load; from trainlane.training.binding import bind\n"
        "for cores in sys.argv[1:]:\n"
        "    print([bind(load('lumi-resnet50', [cores]), 1), sorted(os.sched_getaffinity(0))])"
    )
    lists = [f"slurm.rank_cores=9999,{cores[-1]}", f"slurm.rank_cores={cores[0]},{cores[-1]}"]
    said = subprocess.check_output([sys.executable, "-c", program, *lists], text=True)
    assert list(map(json.loads, said.splitlines())) == [[0, cores], [1, cores[-1:]]]
