"""Evictions, queues and machines that fail, through the fake API server. tests/cluster has some on the real one."""

import os
import signal

import pytest
import yaml

from tests.support.api_server import NAMESPACE, RUNNING, ended, unschedulable
from tests.support.following import TRAINER, Run, settings_for
from trainlane import client
from trainlane.errors import Evicted, InputError, Interrupted
from trainlane.launch import follow, registry
from trainlane.launch.registry import launcher_for
from trainlane.node.supervisor import current_attempt
from trainlane.workspace import activity
from trainlane.workspace.records import STOPPED_EARLY, Failure, JobSpec, Lease, Outcome

BUSY = unschedulable("0/3 nodes are available: 3 Insufficient nvidia.com/gpu.")


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def saved(run, attempt, step):
    run.folder.checkpoint(step).mkdir(parents=True)
    Outcome(finished=False, step=step).save(run.folder.attempt(attempt).outcome)


@pytest.mark.parametrize("is_drained", [True, False], ids=["drained", "deleted"])
def test_an_evicted_step_leaves_its_job_and_a_later_one_collects_it(server, space, clock, step, is_drained):
    run = Run(server, space)
    step["metadata"]["deletionTimestamp"] = "now"
    step["status"] = {"conditions": [{"type": "DisruptionTarget", "status": str(is_drained)}]}
    clock.at(1, run.pods, RUNNING)
    clock.at(5, sigterm)
    with pytest.raises(Evicted):
        run.start()
    assert Lease.load(run.folder.lease).unattended and not run.attempt.save_request.exists()
    assert (server.jobs[run.job.name]["metadata"]["ownerReferences"] is None) == is_drained
    assert activity.status(run.folder) == "unattended"

    run.succeed()
    for node in range(2):
        run.attempt.done(node).touch()
    server.jobs.clear()  # a day after its end
    run.follow()


def test_a_terminated_run_loses_its_job_and_is_listed_as_stopped(server, space, clock, step, monkeypatch):
    run = Run(server, space)

    def remove_and_die(launcher, job, *_):
        launcher.cancel(job)
        raise KeyboardInterrupt

    clock.at(1, run.pods, RUNNING)
    clock.at(5, sigterm)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(follow, "remove", remove_and_die)
        run.start()
    assert not server.jobs and activity.status(run.folder) == "stopped"
    clock.at(10, run.succeed, "train-2")
    assert run.start() == ["stopped", "finished"]


def test_a_stop_outranks_an_eviction(server, space, clock, step):
    run = Run(server, space)
    step["metadata"]["deletionTimestamp"] = "now"
    clock.at(5, run.folder.stop_request.touch)
    clock.at(5, sigterm)
    with pytest.raises(Interrupted, match="Stopped by"):
        run.start()
    assert not server.jobs


def test_a_retried_step_leaves_the_lease_to_nodes_that_are_still_saving(server, space, clock, step, monkeypatch):
    run, leases = Run(server, space), []
    step["metadata"]["deletionTimestamp"] = "now"
    clock.at(1, run.pods, RUNNING)
    clock.at(5, sigterm)
    with pytest.raises(Evicted):
        run.start()
    Failure(cause="preempted", message="received SIGTERM").leave(run.attempt.save_request)
    server.pods = type("Lingering", (dict,), {"clear": lambda _: None})(server.pods)
    clock.at(60, lambda: leases.append(Lease.load(run.folder.lease).attempt))
    clock.at(61, setattr, server, "pods", {})
    clock.at(70, run.succeed, "train-2")
    assert run.start() == ["lost", "finished"] and leases == ["train-1"]


def test_a_queue_that_would_be_bypassed_is_refused_or_served_by_a_trainjob(server, space, step, monkeypatch):
    monkeypatch.setattr(registry.TrainJob, "adapt", lambda *_: None)
    server.documents["/apis/kubeflow.org/v1"] = {"resources": [{"name": "pytorchjobs"}]}

    def chosen(launcher):
        return registry.resolve(settings_for("queue=team", f"launcher={launcher}"), space.run("a")).cluster.launcher

    assert chosen("auto") == "pytorchjob"
    server.queued.remove("PyTorchJob")
    with pytest.raises(InputError, match="bypass the queue team"):
        chosen("auto")
    server.documents[f"/apis/{TRAINER}"] = {"resources": [{"name": "trainjobs"}]}
    assert chosen("auto") == "trainjob"
    with pytest.raises(InputError, match="does not manage a PyTorchJob"):
        chosen("pytorchjob")

    run = Run(server, space, "queue=team")  # were the integration turned off after planning
    launcher_for(run.settings).submit(run.job)
    assert server.created[0]["spec"]["runPolicy"]["suspend"]


def test_what_queues_need_of_a_job(space):
    def rendered(*overrides):
        return client.render("quickstart", [f"cluster.{item}" for item in overrides], workspace=space.root)

    assert "terminationGracePeriodSeconds" in rendered("launcher=trainjob")
    assert "terminationGracePeriodSeconds" not in rendered("launcher=trainjob", "queue=team")
    gang = yaml.safe_load(rendered("annotations={scheduling.volcano.sh/queue-name: team}", "priority_class=high"))
    assert gang["spec"]["runPolicy"]["schedulingPolicy"] == {"queue": "team", "priorityClass": "high"}
    with pytest.raises(InputError, match="cannot mount one volume twice, as at /workspace and /mnt/again"):
        rendered("launcher=trainjob", "volumes={/mnt/again: trainlane}")


def test_a_gang_is_waited_for_like_a_queue(server, space, clock, capsys):
    run = Run(server, space, "start_seconds=100")
    clock.at(1, lambda: server.jobs[run.job.name].update(status={"lastReconcileTime": "now"}))
    clock.at(600, run.succeed)
    run.follow(poll_seconds=10)
    assert "gang scheduler" in capsys.readouterr().out


def test_a_misspelt_queue_is_named(server, space, clock):
    quota = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue teem doesn't exist"}
    workloads = {"items": [{"status": {"conditions": [quota]}}]}
    server.documents[f"/apis/kueue.x-k8s.io/v1beta1/namespaces/{NAMESPACE}/workloads"] = workloads
    assert "teem doesn't exist. Check cluster.queue" in Run(server, space, "queue=teem").error() and clock.now < 40


def test_a_job_that_its_queue_suspends_keeps_its_place(server, space, clock):
    run, found = Run(server, space, "queue=team"), []

    def suspend(value):
        server.jobs[run.job.name]["spec"]["runPolicy"]["suspend"] = value

    clock.at(1, suspend, False)
    clock.at(1, run.pods, RUNNING)
    clock.at(20, suspend, True)
    clock.at(20, Failure(cause="preempted", message="received SIGTERM").leave, run.attempt.save_request)
    clock.at(25, saved, run, "train-1", 5)
    clock.at(25, run.pods, ended(STOPPED_EARLY))
    clock.at(40, server.pods.clear)
    clock.at(3000, suspend, False)
    clock.at(3000, lambda: found.append(current_attempt(run.attempt).name))
    clock.at(3000, run.pods, RUNNING, 1)
    clock.at(3100, run.succeed, "train-2", 1)
    assert run.start(poll_seconds=5) == ["preempted", "finished"]
    assert len(server.created) == 1 and found == ["train-2"] and not server.jobs


def avoided(job):
    affinity = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"].get("affinity", {})
    terms = affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return [field["values"] for term in terms.get("nodeSelectorTerms", []) for field in term["matchFields"]]


def test_a_machine_that_is_blamed_twice_is_left_out_unless_the_job_needs_it(server, space, clock):
    run = Run(server, space, "max_restarts=3")
    for start in (0, 30):
        clock.at(start + 5, run.pods, RUNNING)
        clock.at(start + 10, server.set_pod, 1, ended(137))
    clock.at(70, run.pods, BUSY)
    clock.at(300, run.succeed, "train-4")
    assert run.start(poll_seconds=2) == ["lost", "lost", "unstarted", "finished"]
    assert [avoided(job) for job in server.created] == [[], [], [["machine-1"]], []]


def test_a_run_goes_on_with_the_nodes_that_can_be_had_and_grows_back(server, space, clock):
    run, second = Run(server, space, "nodes=3", "min_nodes=2"), space.run("a").attempt("train-2")

    def stop_as_asked():
        assert second.save_request.exists()
        saved(run, "train-2", 9)
        for node in range(2):
            server.set_pod(node, ended(STOPPED_EARLY))

    clock.at(1, run.pods, RUNNING)
    clock.at(1, server.set_pod, 2, BUSY)
    for node in range(2):
        clock.at(80, server.set_pod, node, RUNNING)
    clock.at(100, server.spare_pods.append, {"spec": {"nodeName": "machine-2"}})
    clock.at(200, lambda: second.save_request.exists() and pytest.fail("it grew before a checkpoint"))
    clock.at(200, lambda: run.folder.checkpoint(5).mkdir(parents=True))
    clock.at(230, stop_as_asked)
    clock.at(260, run.succeed, "train-3")
    assert run.start(poll_seconds=2) == ["unstarted", "preempted", "finished"] and not server.jobs
    assert [attempt.world_size for attempt in run.folder.state().attempts] == [3, 2, 3]
    assert (JobSpec.load(second.spec).global_batch, len(server.created)) == (12, 4)


def test_fewer_than_the_least_are_waited_for(server, space, clock):
    run = Run(server, space, "nodes=3", "min_nodes=2", "start_seconds=200")
    clock.at(1, run.pods, BUSY)
    clock.at(1, server.set_pod, 0, RUNNING)
    assert "cluster.start_seconds=200" in run.error(poll_seconds=5)
