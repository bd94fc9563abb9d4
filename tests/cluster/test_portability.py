"""One run on three launchers. Slurm starts in this sandbox, beside Kubernetes."""

import signal
import subprocess

from tests.cluster.api import IMAGE, state
from tests.cluster.driver import PipelineRun
from tests.cluster.runs import SMALL_NODES
from tests.slurm.runs import MODEL, STEPS, SmallRun
from tests.support.command import ROOT, finish


def test_a_run_starts_locally_continues_on_slurm_and_ends_as_a_pytorchjob(project, operator, monkeypatch):
    subprocess.run([ROOT / "tests/slurm/start.sh"], check=True)
    monkeypatch.setenv("SLURM_CONF", str(state() / "slurm/slurm.conf"))
    run = SmallRun(project.space)
    run.hooks.chmod(0o2775)
    run.order("slow")
    for attempt, place in (("train-1", ["cluster.launcher=local", "cluster.nodes=1"]), ("train-2", [])):
        terminal = run.start(*place, umask=0o002)  # the pods are other users of our group
        run.wait_until_training(attempt)
        terminal.send_signal(signal.SIGINT)
        assert "is saved" in finish(terminal, 1).stderr
    run.withdraw("slow")
    settings = [*MODEL, *SMALL_NODES, "cluster.nodes=1", "cluster.env.PYTHONPATH=/workspace/hooks"]
    PipelineRun(project, image=IMAGE, name=run.name, overrides="\n".join(settings)).run(before="evaluate")

    here, slurm, pods = attempts = run.attempts()
    assert [(a.launcher, a.world_size) for a in attempts] == [("local", 1), ("slurm", 2), ("pytorchjob", 1)]
    assert 0 < here.last_step == slurm.first_step < slurm.last_step == pods.first_step < pods.last_step == STEPS
    assert run.saw_each_sample_once_an_epoch() and (run.folder.model / "model.safetensors").exists()
