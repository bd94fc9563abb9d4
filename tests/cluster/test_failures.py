"""Each failure ends the step soon, names its cause, and leaves no job behind.

The clock starts when the job is created or the fault is ordered, which is before the failure is certain.
"""

import time

import pytest

from tests.cluster.api import BUSYBOX, control_plane, wait_for
from tests.cluster.project import restricted
from tests.cluster.runs import TinyRun
from tests.support.command import result
from trainlane.workspace.records import Plan


def test_a_worker_out_of_memory(project, operator, within):
    run = TinyRun(project)
    step = run.training()
    began = time.time()
    run.order("eat-1")
    error = step.error()
    within(30, "failure: a worker out of memory", began)
    assert "node 1" in error.lower() and "out of memory on the host" in error and "cluster.memory" in error
    assert run.causes() == ["host-memory"] and operator.is_clear()


def test_a_worker_fails_while_the_master_sleeps(project, trainer, within):
    """As a TrainJob under the stock runtime, whose containers restart one by one, and so hide their first log."""
    project.api.delete(project.path("TrainingRuntime", "trainlane", trainer.version))
    run = TinyRun(project, "cluster.max_restarts=0", "cluster.launcher=trainjob")
    run.order("sleep-0")
    run.order("raise-1")
    step = run.reach("train")
    attempt = run.folder.attempt("train-1")
    wait_for(lambda: attempt.rank_failure(1).exists() or not step.is_alive())
    began = time.time()
    error = step.error()
    within(30, "failure: a worker fails while the master sleeps", began)
    assert "Rank 1 on node 1" in error and "ZeroDivisionError: as the test ordered" in error
    assert "Traceback" in attempt.log(1).read_text() and attempt.log(0).stat().st_size
    assert [job["spec"]["runtimeRef"]["name"] for job in trainer.seen_jobs.values()] == ["torch-distributed"]
    assert result(run.folder)["status"] == "failed" and trainer.is_clear()


@pytest.mark.parametrize(
    ("what", "settings", "words"),
    [
        ("a missing image", ["cluster.image=localhost/nowhere:1"], ["localhost/nowhere:1 cannot be pulled"]),
        (
            "an impossible GPU count",
            ["cluster.accelerator=nvidia", "cluster.procs_per_node=8"],
            ["Insufficient nvidia.com/gpu", "cluster.procs_per_node"],
        ),
        ("a missing claim", ["cluster.volumes={/mnt/data: nowhere}"], ['"nowhere" not found', "trainlane setup"]),
        ("a pod that the policy refuses", ["network.capabilities=[IPC_LOCK]"], ["refuses its pods", "IPC_LOCK"]),
        ("an image without Trainlane", [f"cluster.image={BUSYBOX}", "cluster.nodes=1"], ["cannot run the node"]),
    ],
    ids=["image", "gpus", "claim", "policy", "wrong-image"],
)
def test_a_job_that_cannot_start(project, operator, within, what, settings, words):
    error = TinyRun(project, *settings).reach("train").error()
    within(30, f"failure: {what}", operator.first_seen)
    assert all(word in error for word in words)
    assert len(operator.seen_jobs) == 1 and operator.is_clear()


def test_a_403_says_what_to_grant(project, within):
    role = project.path("Role", "trainlane", "rbac.authorization.k8s.io/v1")
    rules = [rule for rule in project.api.get(role)["rules"] if rule["apiGroups"] == [""]]
    project.api.patch(role, {"rules": rules})
    began = time.time()
    error = TinyRun(project).reach("plan").error()
    within(30, "failure: a 403", began)
    assert 'cannot create resource "pytorchjobs"' in error and f"trainlane setup --namespace {project.name}" in error


@pytest.mark.alone
def test_without_pytorchjob_auto_is_trainjob_and_without_either_it_says_what_to_install(project, within):
    def remove(name):
        crd = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"
        project.api.delete(crd)
        wait_for(lambda: not project.api.get(crd))

    run = TinyRun(project)
    try:
        remove("pytorchjobs.kubeflow.org")
        run.start("plan").finish()
        assert Plan.load(run.folder.plan).settings["cluster"]["launcher"] == "trainjob"
        remove("trainjobs.trainer.kubeflow.org")
        began = time.time()
        error = run.start("plan").error()
        within(30, "failure: a missing CRD", began)
    finally:
        control_plane("restore-crds")
    assert "has no PyTorchJob" in error and "Install the Kubeflow Training Operator" in error


def test_a_misspelt_pod_field_fails_in_planning(project):
    error = TinyRun(project, "cluster.pod_patch={spec: {nodeSelecter: {a: b}}}").reach("plan").error(2)
    assert "unknown field" in error and "nodeSelecter" in error and not project.space.runs()


def test_busy_gpus_are_waited_for_until_the_deadline(project, operator):
    holder = {"name": "main", "image": BUSYBOX, "resources": {"limits": {"amd.com/gpu": 2}}}
    project.admit({"name": "holder"}, restricted({"containers": [holder]}))
    step = TinyRun(project, "cluster.accelerator=amd", "cluster.start_seconds=18").reach("train")
    error = step.error()
    assert "waiting: unschedulable" in step.log() and operator.is_clear()
    assert "did not start in cluster.start_seconds=18" in error and "Insufficient amd.com/gpu" in error
