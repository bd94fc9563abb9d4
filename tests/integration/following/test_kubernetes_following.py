"""Following a job through a mock API server, on a clock that the test turns."""

import base64
import itertools
import re

import pytest

from tests.support.api_server import CREATED, NAMESPACE, RUNNING, container, ended, unschedulable
from tests.support.following import CREATING, TRAINER, WORKFLOW, Run, settings_for
from trainlane.errors import InputError, TrainlaneError
from trainlane.launch import follow
from trainlane.launch.base import job_for
from trainlane.launch.kubernetes import api, here
from trainlane.launch.registry import launcher_for, launcher_name
from trainlane.settings import load
from trainlane.workspace.records import Failure


def test_passing_faults_and_a_rotated_token_are_ridden_out(server, space, clock, capsys):
    run = Run(server, space)
    server.faults += [None, None, "reset", 429]  # the job is made, and the answer lost
    clock.at(3, run.pods, RUNNING)
    clock.at(10, server.faults.extend, [429, 500, 503, "reset", None, 504])
    clock.at(50, server.rotate, "second")
    clock.at(80, server.faults.extend, [403, 403, 401, 403])  # a server that has just started
    clock.at(85, run.attempt.log(0).write_text, "step 1\nstep 2\n")
    clock.at(120, run.succeed)
    run.follow()
    output = capsys.readouterr().out
    assert not server.faults and "did not answer" in output and output.count("step 1\nstep 2\n") == 1
    assert [query for method, _, query in server.requests if method == "POST"] == [{"fieldValidation": "Strict"}] * 3


def test_a_failing_server_is_asked_less_and_less_often(server, space, clock, monkeypatch):
    run, times, request = Run(server, space), [], api.Api.request

    def timed(*arguments, **query):
        if server.faults:
            times.append(clock.now)
        return request(*arguments, **query)

    monkeypatch.setattr(api.Api, "request", timed)
    clock.at(2, run.pods, RUNNING)
    clock.at(5, server.faults.extend, [429, 503, "reset", 429, 503])
    clock.at(60, run.succeed)
    run.follow()
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(pauses) == 4 and all(0 < 1.5 * earlier < later for earlier, later in itertools.pairwise(pauses))


def test_a_restarted_step_attaches_and_starts_no_second_job(server, space, clock, monkeypatch, capsys):
    run = Run(server, space)

    def die():
        raise KeyboardInterrupt

    clock.at(2, run.pods, RUNNING)
    clock.at(5, die)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(follow, "remove", lambda *_: None)  # as SIGKILL allows no clean-up
        run.follow()
    clock.at(10, run.succeed)
    run.follow()
    assert f"attaching to the running job {run.job.name}" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "words"), [(401, "Log in again"), (403, "trainlane setup --namespace team")])
def test_rights_that_stay_lost_end_the_step(server, space, clock, status, words):
    run = Run(server, space)
    clock.at(2, run.pods, RUNNING)
    clock.at(5, server.faults.extend, [status] * 100)
    with pytest.raises(TrainlaneError, match=words):
        run.follow()
    assert clock.now < 70


@pytest.mark.parametrize("nodes", [2, 64])
def test_the_number_of_calls_does_not_depend_on_the_number_of_nodes(server, space, clock, nodes):
    run, counts = Run(server, space, f"nodes={nodes}"), []
    clock.at(0.5, run.pods, CREATING)
    clock.at(30, run.pods, RUNNING)
    for seconds in (30, 330):
        clock.at(seconds, lambda: counts.append(len(server.requests)))
    clock.at(330, run.succeed)
    run.follow()
    starting, training = counts[0], counts[1] - counts[0]
    assert starting <= 30 * 2.2 + 5 and training <= 300 / 5 + 2 and len(server.requests) <= counts[1] + 6


_TOO_SMALL = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: 0/3 nodes are available: "
_CERTAIN = {
    "image": (
        container(waiting={"reason": "ImagePullBackOff", "message": "not found"}),
        "trainlane:1 cannot be pulled",
    ),
    "claim": (unschedulable('0/3 nodes are available: persistentvolumeclaim "work" not found.'), "trainlane setup"),
    "gpus": (unschedulable(f"{_TOO_SMALL}3 Preemption is not helpful for scheduling."), "no machine is large enough"),
    "root": (container(waiting={"reason": "CreateContainerConfigError", "message": "runAsNonRoot"}), "numeric USER"),
}
_PASSING = {
    "busy": (unschedulable(f"{_TOO_SMALL}3 No preemption victims found."), "Insufficient nvidia.com/gpu"),
    "unbound": (unschedulable("pod has unbound immediate PersistentVolumeClaims."), "offers ReadWriteMany"),
    "registry": (container(waiting={"reason": "ErrImagePull", "message": "toomanyrequests"}), "toomanyrequests"),
    "relabelling": (container(waiting={"reason": "CreateContainerError", "message": "name is reserved"}), "is busy"),
    "pulling": (CREATING, "pulling the image"),
}


@pytest.mark.parametrize("case", [*_CERTAIN, *_PASSING])
def test_a_wait_is_explained_at_once_and_ends_when_certain_or_at_the_deadline(server, space, clock, capsys, case):
    (status, words), run, shown = (_CERTAIN | _PASSING)[case], Run(server, space, "start_seconds=40"), []
    clock.at(0.5, run.pods, status)
    clock.at(2, lambda: shown.append(capsys.readouterr().out))
    error = run.error()
    assert words in error and shown[0].count(words) == 1
    assert clock.now < 20 if case in _CERTAIN else "cluster.start_seconds=40" in error and clock.now > 40


def test_an_autoscaler_is_waited_for(server, space, clock):
    run = Run(server, space, "autoscaling=true")
    clock.at(0.5, run.pods, _CERTAIN["gpus"][0])
    clock.at(300, run.succeed)
    run.follow(poll_seconds=10)


def test_an_hour_in_a_queue_and_a_pull_of_twelve_minutes_are_no_failures(server, space, clock, capsys):
    run = Run(server, space, "queue=research")
    server.forbidden.add("events")  # as on OpenShift AI

    def suspend(value):
        server.jobs[run.job.name]["spec"]["runPolicy"]["suspend"] = value

    clock.at(0.5, suspend, True)
    clock.at(3600, suspend, False)
    clock.at(3600, run.pods, CREATING)
    clock.at(3600 + 720, run.succeed)
    run.follow(poll_seconds=60)
    assert re.findall("waiting: (.*)", capsys.readouterr().out) == [
        "queued in research",
        "pulling the image and mounting volumes",
    ]


def test_a_queue_is_shown_at_once_and_the_deadline_runs_from_admission(server, space, clock, capsys):
    run, shown = Run(server, space, "queue=research", "start_seconds=20"), []

    def suspend(value):
        server.jobs[run.job.name]["spec"]["runPolicy"]["suspend"] = value

    clock.at(0.5, suspend, True)
    clock.at(2, lambda: shown.append(capsys.readouterr().out))
    clock.at(40, suspend, False)
    clock.at(40, run.pods, CREATING)
    assert "cluster.start_seconds=20" in run.error() and 58 < clock.now < 65
    assert "waiting: queued in research" in shown[0]


def test_only_events_of_this_job_explain_why_it_has_no_pods(server, space, clock, capsys):
    run = Run(server, space)
    server.warn(run.job.name, "FailedCreatePod", "forbidden: an earlier namesake", created="2030-01-01T00:00:00Z")
    server.warn(f"{run.job.name}0", "FailedCreatePod", "forbidden: the tenth attempt")
    clock.at(30, server.warn, run.job.name, "FailedCreatePod", "forbidden: exceeded quota")
    clock.at(60, server.warn, run.job.name, "FailedCreatePod", "forbidden: violates PodSecurity")
    assert "refuses its pods (forbidden: violates PodSecurity)" in run.error() and 70 <= clock.now < 80
    output = capsys.readouterr().out
    assert "check that the Kubeflow Training Operator" in output and "room in the namespace's quota" in output


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (ended(137, "OOMKilled"), "Node 2 (worker-1 on machine-2) ran out of memory on the host"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "was evicted (Evicted): low on disk"),
        (ended(1, message="PermissionError: [Errno 13] Permission denied: '/workspace'"), "cannot use the workspace"),
        (ended(128, "StartError", "python3: not found"), "The image cannot run the node command: python3: not found"),
        (None, "Node 2 lost its pod"),
    ],
    ids=["memory", "eviction", "permission", "image", "deletion"],
)
def test_a_pod_s_end_is_the_cause_and_its_peers_errors_are_not(server, space, clock, status, words):
    run = Run(server, space, "nodes=3")
    clock.at(0.5, run.pods, RUNNING)
    clock.at(3, Failure(cause="peer", message="timed out", node=0, rank=0, time=1).leave, run.attempt.rank_failure(0))
    clock.at(5, lambda: server.set_pod(2, status) if status else server.pods.pop(2))
    error = run.error()
    assert words in error and "timed out" not in error and clock.now < 8


def test_a_container_that_was_restarted_is_judged_by_its_first_end_and_log(server, space, clock):
    run = Run(server, space, "nodes=4")
    (status,) = RUNNING["containerStatuses"]
    first = {"restartCount": 1, "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
    server.logs["worker-2", True] = "the first container's log"
    clock.at(0.5, run.pods, RUNNING)
    for rank in range(3):
        timeout = Failure(cause="peer", message="timed out", node=rank, rank=rank, time=1)
        clock.at(2, timeout.leave, run.attempt.rank_failure(rank))
    clock.at(3, server.set_pod, 3, {"containerStatuses": [status | first]})
    error = run.error()
    assert "Node 3 (worker-2 on machine-3) ran out of memory on the host" in error and clock.now < 15
    assert "timed out" not in error
    assert run.attempt.log(3).read_text() == "the first container's log"


def test_a_worker_that_was_deleted_before_it_ran_is_not_waited_for(server, space):
    run = Run(server, space)
    server.set_pod(1, {"phase": "Pending"})
    assert launcher_for(run.settings).status(run.job)
    server.pods[1]["metadata"]["deletionTimestamp"] = CREATED
    assert launcher_for(run.settings).status(run.job) is None


def test_the_master_s_success_is_not_the_job_s(server, space, clock):
    run = Run(server, space)
    clock.at(0.5, run.succeed)
    clock.at(0.5, server.set_pod, 1, RUNNING)
    clock.at(20, server.set_pod, 1, ended(1, message="RuntimeError: at the very end"))
    assert "Node 1 (worker-0 on machine-1) failed: RuntimeError: at the very end" in run.error()


def test_a_job_takes_after_its_step_whose_workflow_owns_it(server, space, step):
    settings = here.inherit(load("quickstart", ["cluster.launcher=pytorchjob"]), space.root)
    cluster = settings.cluster
    assert (cluster.image, cluster.volume, cluster.volume_path) == ("ours", "work", "ml/workspace")
    assert (cluster.namespace, cluster.pull_secrets) == (NAMESPACE, ["registry"])
    launcher_for(settings).submit(job_for(space.run("a").attempt("train-1"), settings))
    metadata = server.created[0]["metadata"]
    owner = WORKFLOW | {"controller": False, "blockOwnerDeletion": False}
    assert metadata["ownerReferences"] == [owner] and metadata["labels"]["pipeline/runid"] == "run-7"
    with pytest.raises(InputError, match="the workspace is on the PVC work"):
        here.inherit(settings_for("volume=other"), space.root)


def test_auto_prefers_pytorchjob_and_says_what_to_install(server, step):
    settings = load("quickstart", [])
    server.documents["/apis/kubeflow.org/v1"] = {"resources": [{"name": "notebooks"}]}
    with pytest.raises(TrainlaneError, match="Install the Kubeflow Training Operator"):
        launcher_name(settings)
    server.documents[f"/apis/{TRAINER}"] = {"resources": [{"name": "trainjobs"}]}
    assert launcher_name(settings) == "trainjob"
    server.documents["/apis/kubeflow.org/v1"]["resources"].append({"name": "pytorchjobs"})
    assert launcher_name(settings) == "pytorchjob"


def test_an_older_trainer_gets_its_own_form_and_what_it_cannot_carry_is_said(server, space, capsys):
    def schema(**fields):
        return {"properties": fields}

    def submit(*overrides):
        run = Run(server, space, "launcher=trainjob", *overrides)
        server.jobs.clear()
        launcher_for(run.settings).submit(run.job)
        return server.created[-1]["spec"]

    with pytest.raises(TrainlaneError, match=r"has no TrainJob\. Install Kubeflow Trainer"):
        submit()
    pod = schema(volumes={}, containers={"items": schema(name={}, volumeMounts={})})
    job = schema(spec=schema(podTemplateOverrides={"items": schema(spec=pod)}))
    schemas = {"org.kubeflow.trainer.v1alpha1.TrainJob": job}
    server.documents[f"/openapi/v3/apis/{TRAINER}"] = {"components": {"schemas": schemas}}
    spec = submit()
    assert spec.keys() == {"runtimeRef", "trainer", "podTemplateOverrides"} and "only 30 s" in capsys.readouterr().out
    assert spec["podTemplateOverrides"][0]["spec"].keys() == {"volumes", "containers"}
    server.documents[f"/apis/{TRAINER}/namespaces/{NAMESPACE}/trainingruntimes/trainlane"] = {"spec": {}}
    assert submit()["runtimeRef"] == {"kind": "TrainingRuntime", "name": "trainlane"} and not capsys.readouterr().out
    assert submit("runtime=site")["runtimeRef"] == {"kind": "ClusterTrainingRuntime", "name": "site"}
    with pytest.raises(InputError, match="cannot set securityContext"):
        submit("pod_patch={spec: {securityContext: {fsGroup: 7}}}")


def test_a_secret_is_read_through_the_api(server):
    data = {"HF_TOKEN": base64.b64encode(b"value\n").decode()}
    server.documents[f"/api/v1/namespaces/{NAMESPACE}/secrets/hub"] = {"data": data}
    assert here.secret_variables("", "hub") == {"HF_TOKEN": "value"}
    with pytest.raises(InputError, match="no secret 'other' in team"):
        here.secret_variables("", "other")


@pytest.mark.parametrize("text", ["", "clusters: [", "just text", "current-context: gone\ncontexts: []"])
def test_without_a_usable_kubeconfig_nothing_is_contacted(tmp_path, monkeypatch, text):
    (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(InputError, match=r"No Kubernetes cluster is configured|config cannot be read"):
        api.Api()


_TRACE = "rank 3: Traceback (most recent call last):\n  ...\ntorch.OutOfMemoryError: CUDA out of memory.\n"


@pytest.mark.parametrize("message", ["", _TRACE], ids=["in the log", "in the termination message too"])
def test_a_full_gpu_that_only_the_previous_log_tells_of_is_named_with_its_rank(server, space, clock, message):
    run = Run(server, space, "nodes=2", "procs_per_node=2")
    run.settings = run.settings.replace(train={"batch_size": 1})  # or it would be halved
    (status,) = RUNNING["containerStatuses"]
    first = {"restartCount": 1, "lastState": {"terminated": {"exitCode": 1, "reason": "Error", "message": message}}}
    server.logs["worker-0", True] = _TRACE
    clock.at(0.5, run.pods, RUNNING)
    for rank in range(2):
        timeout = Failure(cause="peer", message="timed out", node=0, rank=rank, time=1)
        clock.at(2, timeout.leave, run.attempt.rank_failure(rank))
    clock.at(3, server.set_pod, 1, {"containerStatuses": [status | first]})
    error = run.error()
    assert re.match(r"Rank 3 on node 1 \(.*\) ran out of GPU memory", error)
    assert "train.batch_size" in error and "timed out" not in error


def test_a_job_that_jobset_may_not_create_is_a_refusal(server, space, clock):
    run = Run(server, space)
    clock.at(1, server.warn, run.job.name, "JobCreationFailed", 'Job.batch "node" is invalid')
    assert "refuses its pods" in run.error() and clock.now < 30


@pytest.mark.parametrize(
    ("reason", "message", "is_deadline"),
    [
        ("PyTorchJobFailed", "Job a has failed because it was active longer than specified deadline", True),
        ("DeadlineExceeded", "", True),
        ("PyTorchJobFailed", "PyTorchJob before-the-deadline is failed because 1 Worker replica(s) failed.", False),
    ],
)
def test_a_deadline_is_told_from_a_run_that_is_named_after_one(server, space, clock, reason, message, is_deadline):
    run, failed = Run(server, space), {"type": "Failed", "status": "True", "reason": reason, "message": message}
    clock.at(1, lambda: server.jobs[run.job.name].update(status={"conditions": [failed]}))
    assert ("cluster.deadline_seconds" in run.error()) == is_deadline


@pytest.mark.parametrize(("cause", "ends_after"), [("429 toomanyrequests", 40), ("not found", 15)])
def test_a_back_off_that_omits_its_cause_is_judged_by_the_last_pull(server, space, clock, cause, ends_after):
    run = Run(server, space, "start_seconds=40")
    clock.at(0.5, run.pods, container(waiting={"reason": "ErrImagePull", "message": cause}))
    clock.at(3, run.pods, container(waiting={"reason": "ImagePullBackOff", "message": 'Back-off pulling image "a:1"'}))
    assert cause in run.error() and ends_after < clock.now < ends_after + 5


def test_a_wrong_attachment_and_a_missing_operator_end_the_wait_soon(server, space, clock):
    assert "choose another cluster.launcher" in Run(server, space).error() and clock.now < 130
    server.created.clear()
    run, began = Run(server, space), clock.now
    clock.at(began + 2, run.pods, CREATING)
    missing = "cannot find a network-attachment-definition (rocee) in namespace (team): not found"
    server.warn(f"{run.job.name[:-1]}2-master-0", "FailedCreatePodSandBox", f"plugin failed (add): Multus: {missing}")
    assert "(rocee) in namespace (team). Check network.attachments" in run.error() and clock.now < began + 30


def test_nodes_take_the_steps_user_except_on_openshift(server, space, step):
    def security(*overrides):
        return (
            here.inherit(settings_for(*overrides), space.root).cluster.pod_patch.get("spec", {}).get("securityContext")
        )

    assert security() is None
    step["spec"]["containers"][1]["securityContext"] = {"runAsUser": 1000, "runAsGroup": 1000, "privileged": False}
    assert security("pod_patch={spec: {securityContext: {runAsGroup: 5}}}") == {"runAsUser": 1000, "runAsGroup": 5}
    step["metadata"]["annotations"] = {"openshift.io/scc": "restricted-v2"}
    assert security() is None
