"""Whatever happens to the step, the pods or the API server, no orphan stays and no work is done twice."""

import time

import pytest

from tests.cluster import kueue
from tests.cluster.api import control_plane, wait_for
from tests.cluster.runs import STEPS, TinyRun
from tests.support import mishaps
from tests.support.command import result, trainlane
from trainlane import client
from trainlane.workspace.records import Lease


def test_a_terminated_run_frees_its_nodes_and_is_listed_as_stopped(project, operator, within):
    run = TinyRun(project, "cluster.nodes=1")
    step = run.training()
    began = time.time()
    step.terminate()
    wait_for(lambda: not operator.jobs() and not operator.pods())
    within(30, "Terminate: the job's pods are gone", began)
    assert len(run.folder.checkpoint_steps()) == 1 and client.runs(workspace=project.space.root)[0].status == "stopped"


def test_evicting_the_step_restarts_no_node_whether_or_not_the_server_retries(project, operator):
    run = TinyRun(project, "cluster.lease_seconds=10")
    run.training().evict()
    second = run.start("train")
    second.wait_until_said("attaching to the running job")
    wait_for(lambda: not Lease.load(run.folder.lease).unattended)
    second.evict()
    before = run.step_of("train-1")
    wait_for(lambda: run.step_of("train-1") > before + 24)  # longer than the lease
    assert "ownerReferences" not in operator.jobs()[0]["metadata"]  # a failed workflow is soon removed
    run.hurry()
    wait_for(lambda: {pod["status"]["phase"] for pod in operator.pods()} <= {"Succeeded"})
    assert "has finished meanwhile" in run.start("train").finish()
    run.run()
    assert result(run.folder)["status"] == "succeeded" and run.causes() == ["finished"] and len(operator.seen_pods) == 2
    weights = [(folder.model / "model.safetensors").read_bytes() for folder in (run.folder, run.undisturbed())]
    assert weights[0] == weights[1]


def test_a_run_goes_on_without_a_node_that_is_taken_away_and_sees_each_sample_once(project, operator):
    def offer(count):
        amount = {f"test/{project.name}": str(count)}
        project.api.patch("/api/v1/nodes/node1/status", {"status": {"capacity": amount, "allocatable": amount}})

    offer(3)
    sizes = ["cluster.nodes=3", "cluster.min_nodes=2", f"cluster.resources={{test/{project.name}: 1}}"]
    run = TinyRun(project, *sizes, "cluster.start_seconds=80", "train.max_steps=90", "train.save_steps=10")
    run.order("note-samples")
    step = run.training()
    offer(2)
    project.api.delete(project.path("Pod", f"{operator.jobs()[0]['metadata']['name']}-worker-1"))
    wait_for(lambda: len(operator.seen_jobs) == 4)  # the last only asks whether a third node can be had
    run.hurry()
    assert "Going on with 2 nodes" in step.finish() and operator.is_clear()
    assert [(a.world_size, a.cause) for a in run.folder.state().attempts] == [
        (3, "preempted"),
        (3, "unstarted"),
        (2, "finished"),
    ]
    seen = mishaps.samples_by_step(run.folder)
    for first in range(0, 90, 9):  # 103 samples at a global batch of 12
        assert sorted(n for at in range(first, first + 9) for n in seen[at]) == list(range(103))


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
    run.delete()  # its workflow owns the job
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
    run = TinyRun(project, "cluster.queue=research", "cluster.nodes=1", "cluster.launcher=pytorchjob")
    assert "would bypass the queue research" in run.start("plan").error(2)
    with kueue.managing(project, "pytorchjobs"):
        run.start("plan").finish()
    step = run.reach("train")  # even without the webhook, the job waits
    step.wait_until_said("waiting: queued in research")
    name = operator.jobs()[0]["metadata"]["name"]
    operator.suspend(name, False)
    run.wait_until_training()
    operator.suspend(name, True)
    step.wait_until_said("waiting: queued in research", times=2)
    assert run.causes() == ["preempted", "running"] and run.folder.checkpoint_steps()
    operator.suspend(name, False)
    run.wait_until_training("train-2")
    assert len(operator.seen_jobs) == 1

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
    project.api.delete(project.path("Pod", first.pod))

    before = run.step_of("train-1")
    control_plane("restart-api-server", 11)  # longer than the step goes without asking
    assert run.step_of("train-1") > before
    run.hurry()
    assert "did not answer" in second.finish()
    assert run.causes() == ["finished"] and run.folder.state().trained_steps == STEPS
    assert len(operator.seen_jobs) == 1 and len(operator.seen_pods) == 2 and not operator.jobs()
    wait_for(operator.is_clear)  # the garbage collector, which removes the ended pods, is slow to reconnect
