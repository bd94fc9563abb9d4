"""Whatever happens to the step, the pods or the API server, no orphan stays and no work is done twice."""

import signal
import time

import pytest

from tests.cluster.api import control_plane, wait_for
from tests.cluster.runs import STEPS, TinyRun
from tests.support.command import result, trainlane


def test_sigterm_to_the_step_removes_the_job(project, operator, within):
    run = TinyRun(project, "cluster.nodes=1")
    step = run.training()
    began = time.time()
    step.send(signal.SIGTERM)
    wait_for(lambda: not operator.jobs())
    within(5, "SIGTERM: the job is removed", began)
    error = step.error()
    (saved,) = run.folder.checkpoint_steps()
    assert f"Stopped by SIGTERM. Step {saved} is saved." in error and operator.is_clear()


def test_after_sigkill_the_nodes_stop_when_the_lease_ends(project, operator, within):
    lease = 10
    run = TinyRun(project, f"cluster.lease_seconds={lease}")
    step = run.training()
    began = time.time()
    step.kill()
    wait_for(lambda: not project.processes("trainlane.node"))
    assert time.time() - began > lease * 0.7  # it is renewed after each fifth
    within(lease + 20, f"SIGKILL: the nodes have saved and stopped, with a lease of {lease} s", began)
    assert run.folder.checkpoint_steps() and not project.processes("trainlane.training") and operator.jobs()
    project.api.delete(project.path("Pod", step.pod))  # which owns the job
    wait_for(operator.is_clear)
    assert run.folder.checkpoint_steps()


def test_a_run_outlives_the_deletion_of_a_worker_and_of_the_master(project, operator):
    run = TinyRun(project)
    step = run.training()
    for attempt, victim in ((1, "worker"), (2, "master")):
        (job,) = operator.jobs()
        project.api.delete(project.path("Pod", f"{job['metadata']['name']}-{victim}-0"))
        run.wait_until_training(f"train-{attempt + 1}")
    run.hurry()
    print(step.finish())
    run.run()
    done = result(run.folder)
    assert (done["status"], done["steps"]) == ("succeeded", STEPS) and done["evaluation"]["accuracy"] > 0.9
    assert run.causes() == ["preempted", "preempted", "finished"] and done["resumed_from_step"] > 0
    assert not any(attempt["steps_lost"] for attempt in done["attempts"]) and operator.is_clear()


def test_a_queue_may_take_its_nodes_back_and_stop_ends_a_job_whose_step_is_gone(project, operator, tmp_path):
    run = TinyRun(project, "cluster.queue=research", "cluster.nodes=1")
    step = run.reach("train")
    step.wait_until_said("waiting: queued in research")
    name = operator.jobs()[0]["metadata"]["name"]
    operator.suspend(name, False)
    run.wait_until_training()
    operator.suspend(name, True)
    step.wait_until_said("waiting: queued in research", times=2)
    assert run.causes() == ["preempted", "running"] and run.folder.checkpoint_steps()

    step.kill()
    variables = {"KUBECONFIG": project.kubeconfig(tmp_path / "config")}
    trainlane("stop", "tiny", "--workspace", project.space.root, env=variables)
    assert run.causes() == ["preempted", "stopped"] and operator.is_clear()


@pytest.mark.alone
def test_restarts_of_the_step_and_of_the_api_server_change_nothing(project, operator):
    run = TinyRun(project)
    first = run.training()
    first.kill()
    second = run.start("train")
    second.wait_until_said("attaching to the running job")
    wait_for(lambda: [owner["name"] for owner in operator.jobs()[0]["metadata"]["ownerReferences"]] == [second.pod])
    project.api.delete(project.path("Pod", first.pod))

    before = run.step_of("train-1")
    control_plane("restart-api-server", 11)  # longer than the step goes without asking
    assert run.step_of("train-1") > before
    run.hurry()
    assert "did not answer" in second.finish()
    assert run.causes() == ["finished"] and run.folder.state().trained_steps == STEPS
    assert len(operator.seen_jobs) == 1 and len(operator.seen_pods) == 2 and not operator.jobs()
    wait_for(operator.is_clear)  # the garbage collector, which removes the ended pods, is slow to reconnect
