"""Whole runs on two real Slurm nodes."""

import json
import os
import signal
import sys
import sysconfig

from tests.slurm.runs import MODEL, SAMPLES, STEPS, SmallRun, field, slurm
from tests.support import samples
from tests.support.command import ROOT, finish, processes, result, start, trainlane, wait_for
from trainlane.settings.sections.slurm import parse_time
from trainlane.workspace import Workspace


def on_one_core(attempt, rank):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # as the nodes are; sums depend on the number of threads


def causes(run):
    return [attempt.cause for attempt in run.attempts()]


def has_ended(job):
    return field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING")


def test_a_job_requeues_itself_with_nobody_following_and_ends_with_the_same_weights(space, tmp_path):
    run = SmallRun(space, "cluster.lease_seconds=5", name="")
    run.order("slow")
    run.order("hold-evaluation")
    terminal = run.start()
    run.wait_until_training("train-1")
    job = run.job
    terminal.send_signal(signal.SIGHUP)
    assert f"No longer following Slurm job {job}, which goes on" in finish(terminal, 1).stderr
    assert "unattended" in trainlane("runs", "--workspace", space.root).stdout and not run.folder.result.exists()
    run.wait_until_training("train-1", beyond=run.step_of("train-1") + 7)  # longer than the lease

    minutes = parse_time(field(job, "RunTime")) // 60 + 3
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")  # now Slurm itself finds the warning due
    wait_for(lambda: field(job, "Restarts") == "1")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    (saved,) = run.folder.checkpoint_steps()
    run.wait_until_training("train-2")

    terminal = run.start()  # the same command, which names no run
    wait_for(lambda: f"attaching to Slurm job {job}" in run.folder.pipeline_log.read_text())
    run.withdraw("slow")
    wait_for((run.hooks / "evaluating").exists, 400)
    exported = (run.folder.model / "model.safetensors").stat().st_mtime_ns
    slurm("scancel", "--full", "--signal=USR1", job)
    wait_for(lambda: field(job, "Restarts") == "2")
    run.withdraw("hold-evaluation")
    shown = finish(terminal).stdout
    print(shown)

    assert f"The job is near its time limit. Requeueing Slurm job {job}." in shown
    assert causes(run) == ["preempted", "preempted", "finished"] and (run.job, field(job, "Restarts")) == (job, "2")
    assert run.attempts()[-1].name == "evaluate-1"
    assert (run.folder.model / "model.safetensors").stat().st_mtime_ns == exported
    assert (result(run.folder)["resumed_from_step"], result(run.folder)["steps"]) == (saved, STEPS) and saved < STEPS
    assert run.saw_each_sample_once_an_epoch()
    from tests.support import ranks  # it imports torch, which the other tests can do without

    elsewhere = Workspace.at(tmp_path / "elsewhere")
    samples.idx_folder(elsewhere.root / "digits", train=SAMPLES)
    straight = ranks.job(elsewhere, "straight", *MODEL, ranks=2, hook=on_one_core)
    assert ranks.largest_difference(straight.weights, ranks.load_file(run.folder.model / "model.safetensors")) == 0


def test_a_job_survives_preemption_and_scancel_ends_it_saved(space):
    run = SmallRun(space)
    run.order("slow")
    terminal = run.start()
    run.wait_until_training("train-1")
    slurm("scontrol", "requeue", run.job)  # what pre-emption does
    run.wait_until_training("train-2")
    slurm("scancel", run.job)
    said = finish(terminal, 1).stderr
    first, second = run.attempts()
    assert f"Slurm job {run.job} was cancelled. Step {second.last_step} is saved. To continue" in said
    assert 0 < first.last_step == second.first_step < second.last_step == run.folder.checkpoint_steps()[-1]
    assert field(run.job, "JobState") == "CANCELLED" and result(run.folder)["status"] == "failed"


def test_a_failing_node_is_restarted_in_place_and_then_named(space):
    run = SmallRun(space)
    run.order("raise-1")
    said = run.run(code=1).stderr
    assert causes(run) == ["error", "error"], "\n".join(map(repr, run.attempts()))
    assert "Rank 1 on node 1 (n2) failed: ZeroDivisionError: as the test ordered." in said
    assert "The same error came twice" in said and str(run.folder.attempt("train-2").log(1)) in said
    assert (field(run.job, "JobState"), field(run.job, "Restarts")) == ("FAILED", "0")


def test_a_whole_run_with_modules_sharding_and_awkward_values(tmp_path):
    space = Workspace.at(tmp_path / 'it\'s 100%j "odd" #1 $(touch x)')
    awkward = "a 'b' \"c\" $HOME `id` \\ #d"
    modules = tmp_path / "my modules"
    modules.mkdir()
    (modules / "tools.lua").write_text('setenv("FROM_MODULE", "loaded")')
    python = tmp_path / "my python"
    python.write_text(f'#!/bin/sh\necho "$FROM_SETUP $GIVEN" >"$0.$(hostname)"\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    values = {
        "slurm.module_paths": str(modules),
        "slurm.modules": "tools",
        "slurm.setup": "export FROM_SETUP=$FROM_MODULE",
        "slurm.python": str(python),
        "slurm.options": f"--comment={awkward}",
        "slurm.shard_partition": "standard-g",
        "cluster.env.GIVEN": awkward,
    }
    run = SmallRun(space, *(f"{key}={json.dumps(value)}" for key, value in values.items()), name="Zoë's $USER")
    # Habits of users' shells that must not reach our jobs.
    shown = run.run(env={"SQUEUE_PARTITION": "other", "SQUEUE_FORMAT": "%u", "SBATCH_NO_REQUEUE": "1"}).stdout
    print(shown)
    done = result(run.folder)
    assert (done["status"], done["world_size"], done["dataset"]["reused"]) == ("succeeded", 2, False)
    assert done["evaluation"]["accuracy"] > 0.9 and causes(run) == ["finished"]
    assert [python.with_suffix(f".{node}").read_text() for node in ("n1", "n2")] == [f"loaded {awkward}\n"] * 2
    (sharding,) = space.datasets.glob(".jobs/*/*.log")
    assert (field(sharding.stem, "Partition"), field(sharding.stem, "JobState")) == ("standard-g", "COMPLETED")
    assert shown.count("submitted Slurm job") == 2 and field(run.job, "Requeue") == "1"

    # An evaluation gets the site's settings from the run, so it too is sharded in a job and scored on both nodes.
    given = ["cluster.launcher=slurm", "data.source=digits", "--workspace", space.root, "--json"]
    scored = trainlane("evaluate", run.name, *given)
    assert json.loads(scored.stdout)["confusion_matrix"] == done["evaluation"]["confusion_matrix"]
    assert scored.stderr.count("submitted Slurm job") == 2
    assert [(a["launcher"], a["world_size"]) for a in result(space.evaluations()[0])["attempts"]] == [("slurm", 2)]

    # Slurm reads the rendered script's own lines as it did the command line.
    script = tmp_path / "rendered.sh"
    script.write_text(trainlane("render", "quickstart", *run.overrides, "--workspace", space.root).stdout)
    held = slurm("sbatch", "--parsable", "--hold", script)
    assert slurm("squeue", "-h", "-j", held, "-o", "%k") == awkward
    slurm("scancel", held)


def test_a_script_runs_on_both_nodes(space):
    run = SmallRun(space, f"train.script={ROOT / 'examples/plain_script.py'}")
    run.run()
    done = result(run.folder)
    assert (done["status"], done["world_size"], causes(run)) == ("succeeded", 2, ["finished"])
    assert 0 < done["evaluation"]["accuracy"] <= 1 and (run.folder.model / "model.pt").exists()


def test_a_whole_run_inside_apptainer(space, bed):
    packages = f"{sysconfig.get_path('purelib')}:/opt/host-packages:ro"
    run = SmallRun(space, f"cluster.image={bed}/trainlane.sif", f"slurm.binds={packages}")
    run.overrides.append(
        f"slurm.setup=export APPTAINER_USERNS=1 APPTAINER_CONFIGDIR={bed}/apptainer"
    )  # as without root
    run.overrides.append(f"cluster.env.PYTHONPATH={run.hooks}")  # so Trainlane is the image's
    run.order("slow")
    terminal = run.start()
    run.wait_until_training("train-1")
    inside = processes(space, "trainlane.training")
    assert [process.cmdline()[0] for process in inside] == ["/opt/trainlane/bin/python3"] * 2
    slurm("scancel", "--signal=USR1", run.job)  # this reaches the nodes, and not the keeper
    run.wait_until_training("train-2")
    assert field(run.job, "Restarts") == "1"
    terminal.send_signal(signal.SIGINT)
    said = finish(terminal, 1).stderr
    assert f"Stopped by SIGINT. Step {run.attempts()[1].last_step} is saved." in said and has_ended(run.job)
    run.withdraw("slow")
    run.run()
    assert causes(run) == ["preempted", "stopped", "finished"] and run.saw_each_sample_once_an_epoch()


def test_two_lumi_jobs_get_their_own_miopen_caches_on_every_node(space, bed, tmp_path):
    """The recipe as shipped, but for its data and its image. It ends at pre-flight, as the GPUs are not real."""
    (tmp_path / "lumi-aif-singularity-bindings.lua").write_text("")
    folder = samples.class_folders(tmp_path / "imagenet/train", {"a": 12, "b": 12}).parent
    given = [f"data.source={folder}", "slurm.account=project_1", "cluster.image=", f"slurm.module_paths={tmp_path}"]
    terminals = [start("run", "lumi-resnet50", *given, "--workspace", space.root, "--name", name) for name in "ab"]
    assert all("Pre-flight failed" in finish(terminal, 1).stderr for terminal in terminals)
    assert len([*space.datasets.glob(".jobs/*/*.log")]) == 1
    for name in "ab":
        (log,) = space.run(name).submission.parent.glob("*.log")
        asked = [field(log.stem, key) for key in ("Account", "Partition", "NumCPUs", "TresPerNode", "TimeLimit")]
        assert asked == ["project_1", "standard-g", "112", "gres:gpu:8", "2-00:00:00"]
        for node in ("n1", "n2"):
            caches = bed / f"state/slurm/{node}/tmp/miopen-0-{log.stem}"
            assert {path.name for path in caches.iterdir()} == {"db", "cache"}


def test_a_queued_job_outlives_a_killed_command_keeps_its_settings_and_can_be_stopped(space):
    run = SmallRun(space, "slurm.options=--begin=now+1hour")
    terminal = run.start()
    wait_for(lambda: "is pending (BeginTime)" in run.folder.pipeline_log.read_text())
    terminal.kill()
    terminal.wait()
    wait_for(lambda: "unattended" in trainlane("runs", "--workspace", space.root).stdout)
    job = json.loads(run.folder.submission.read_text())["id"]
    assert f"still has Slurm job {job}, with other settings" in run.run("cluster.launcher=local", code=2).stderr
    assert field(job, "JobState") == "PENDING"
    trainlane("stop", run.name, "--workspace", space.root)
    assert field(job, "JobState") == "CANCELLED" and not run.folder.submission.exists()


def test_what_cannot_start_is_said_once(space):
    run = SmallRun(space)
    assert "invalid partition specified: gpu" in run.run("slurm.partition=gpu", code=2).stderr
    assert not space.runs()
    assert "would never start the job (PartitionTimeLimit)" in run.run("slurm.time=4-00:00:00", code=2).stderr
    said = run.run("slurm.modules=missing", code=1).stderr
    assert "Trainlane did not start on node 0" in said and "module(s) are unknown" in said and causes(run) == ["fatal"]
