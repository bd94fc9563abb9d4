"""What is sent to a cluster. tests/cluster has a real API server judge the same."""

import json
import re
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trainlane import client
from trainlane.errors import InputError
from trainlane.launch.base import job_for
from trainlane.launch.kubernetes import pod
from trainlane.settings import load
from trainlane.workspace import Workspace

TRAINJOB = "cluster.launcher=trainjob"


def render(*overrides, name="check"):
    return yaml.safe_load(client.render("quickstart", ["cluster.image=trainlane:1", *overrides], name=name))


def templates(*overrides, **options):
    return [spec["template"] for spec in render(*overrides, **options)["spec"]["pytorchReplicaSpecs"].values()]


def by_name(items):
    return {item["name"]: item for item in items}


@pytest.mark.parametrize(("nodes", "roles"), [(1, {"Master": 1}), (64, {"Master": 1, "Worker": 63})])
def test_a_job_is_replaced_whole_and_leaves_no_pod_running(nodes, roles):
    spec = render(f"cluster.nodes={nodes}", "cluster.procs_per_node=8", "cluster.deadline_seconds=60")["spec"]
    replicas = spec["pytorchReplicaSpecs"]
    assert {role: replicas[role]["replicas"] for role in replicas} == roles and spec["nprocPerNode"] == "8"
    assert {replica["restartPolicy"] for replica in replicas.values()} == {"Never"}
    assert (spec["runPolicy"]["cleanPodPolicy"], spec["runPolicy"]["activeDeadlineSeconds"]) == ("Running", 60)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], {"cpu": "2", "memory": "4Gi"}),
        (["accelerator=nvidia", "procs_per_node=8"], {"cpu": "32", "memory": "128Gi", "nvidia.com/gpu": "8"}),
        (["accelerator=amd", "cpus=1500m", "memory=500Mi"], {"cpu": "1500m", "memory": "500Mi", "amd.com/gpu": "1"}),
        (
            ["accelerator=nvidia", "resources={nvidia.com/gpu: 0, nvidia.com/mig-1g.10gb: 1}"],
            {"cpu": "4", "memory": "16Gi", "nvidia.com/mig-1g.10gb": "1"},
        ),
    ],
)
def test_resources(settings, expected):
    for template in templates(*(f"cluster.{setting}" for setting in settings)):
        assert template["spec"]["containers"][0]["resources"] == {"requests": expected, "limits": expected}


@pytest.mark.parametrize("attempt", ["train-1", "evaluate-1"])
def test_every_stage_has_sized_shared_memory_and_writable_caches_under_any_uid(space, attempt):
    settings = load("quickstart", ["cluster.volume=work", "cluster.procs_per_node=4", "cluster.image=trainlane:1"])
    spec = pod.template(job_for(space.run("a").attempt(attempt), settings), "pytorch")["spec"]
    (container,), volumes = spec["containers"], by_name(spec["volumes"])
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"} and "emptyDir" in mounted["/tmp"]
    assert mounted["/workspace"]["persistentVolumeClaim"] == {"claimName": "work"}
    assert container["command"][-2:] == ["trainlane.node", f"/workspace/runs/a/logs/{attempt}"]
    variables = by_name(container["env"])
    assert all(variables[name]["value"].startswith("/tmp") for name in ("HOME", "HF_HOME", "TRITON_CACHE_DIR"))
    assert "runAsUser" not in json.dumps(spec) and container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_the_fabric_is_on_every_replica_and_no_gid_index_is():
    fabric = ["network.attachments=[a,fabric/b@rail1]", "network.rdma_resource=rdma/hca", "network.rdma=require"]
    master, worker = templates(*fabric, "network.capabilities=IPC_LOCK")
    networks = json.loads(worker["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"])
    assert networks == [{"name": "a"}, {"name": "b", "namespace": "fabric", "interface": "rail1"}]
    (container,) = worker["spec"]["containers"]
    assert container["resources"]["limits"]["rdma/hca"] == "1" and master == worker and "GID" not in str(worker)
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}


def test_the_queue_labels_the_job_and_not_its_pods():
    job = render("cluster.queue=research")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research" and "kueue" not in str(job["spec"])


def test_kubernetes_expands_nothing_in_names_and_values():
    (container,) = templates("cluster.env={A: $(HOME)}", name="$(HOME)")[0]["spec"]["containers"]
    assert by_name(container["env"])["A"]["value"] == "$$(HOME)" and "/$$(HOME)/" in container["command"][-1]


def test_a_claim_that_is_mounted_twice_is_one_volume():
    spec = templates("cluster.volume=work", "cluster.volumes={/mnt/a: work, /mnt/b: data, /mnt/c: data}")[0]["spec"]
    claims = [volume["persistentVolumeClaim"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume]
    assert claims == [{"claimName": "work"}, {"claimName": "data"}]
    assert {mount["name"] for mount in spec["containers"][0]["volumeMounts"]} == by_name(spec["volumes"]).keys()


def test_a_patch_merges_by_name_and_removes_with_null():
    containers = "[{name: pytorch, env: [{name: HOME, value: /h}]}, {name: side, image: side}]"
    spec = templates(f"cluster.pod_patch={{spec: {{securityContext: null, containers: {containers}}}}}")[0]["spec"]
    ours, side = spec["containers"]
    assert by_name(ours["env"])["HOME"]["value"] == "/h" and "HF_HOME" in by_name(ours["env"])
    assert side == {"name": "side", "image": "side"} and "securityContext" not in spec


def test_only_our_containers_must_not_be_root_as_the_operators_init_container_is():
    patch = "cluster.pod_patch={spec: {containers: [{name: side, image: side}]}}"
    for template in templates(patch):
        assert "runAsNonRoot" not in template["spec"]["securityContext"]
        assert [item["securityContext"]["runAsNonRoot"] for item in template["spec"]["containers"]] == [True, True]
    with_uid = templates("cluster.pod_patch={spec: {securityContext: {runAsUser: 1000}}}")[1]["spec"]
    assert with_uid["securityContext"]["runAsNonRoot"]


def test_a_patch_can_mount_a_volume_a_second_time():
    patch = "{spec: {containers: [{name: pytorch, volumeMounts: [{name: workspace, mountPath: /data}]}]}}"
    mounts = templates(f"cluster.pod_patch={patch}")[0]["spec"]["containers"][0]["volumeMounts"]
    assert [mount["mountPath"] for mount in mounts if mount["name"] == "workspace"] == ["/workspace", "/data"]


def test_the_workspace_can_be_mounted_elsewhere():
    (container,) = templates("cluster.mount_path=/work/", "cluster.volumes={/workspace: code}")[0]["spec"]["containers"]
    assert by_name(container["volumeMounts"])["workspace"]["mountPath"] == "/work"
    assert container["command"][-1] == "/work/runs/check/logs/train-1"


@pytest.mark.parametrize("name", ["pytorch", "node"])
def test_a_patch_may_call_the_container_by_either_kinds_name(name):
    patch = f"cluster.pod_patch={{spec: {{containers: [{{name: {name}, resources: {{requests: {{cpu: 1m}}}}}}]}}}}"
    (container,) = templates(patch)[0]["spec"]["containers"]
    assert (container["name"], container["resources"]["requests"]["cpu"]) == ("pytorch", "1m")
    assert render(patch, TRAINJOB)["spec"]["trainer"]["resourcesPerNode"] == container["resources"]


def test_a_further_container_may_still_be_called_node():
    spec = templates("cluster.pod_patch={spec: {containers: [{name: node, image: side}]}}")[0]["spec"]
    assert [(item["name"], item["image"]) for item in spec["containers"]] == [
        ("pytorch", "trainlane:1"),
        ("node", "side"),
    ]


def test_a_trainjob_starts_in_the_working_folder(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    patch = f"cluster.pod_patch={{spec: {{containers: [{{name: node, workingDir: {folder}}}]}}}}"
    command = render(patch, TRAINJOB)["spec"]["trainer"]["command"]
    assert subprocess.check_output([*command[: command.index("python3")], "pwd"], text=True) == f"{folder}\n"


def test_a_trainjob_has_the_pod_of_a_pytorchjob():
    settings = ["cluster.nodes=3", "cluster.procs_per_node=8", "cluster.accelerator=amd", "network.attachments=roce"]
    spec, expected = render(*settings, TRAINJOB)["spec"], templates(*settings)[0]
    (container,), trainer = expected["spec"]["containers"], spec["trainer"]
    assert (trainer["numNodes"], trainer["numProcPerNode"], trainer["resourcesPerNode"]) == (
        3,
        8,
        container["resources"],
    )
    assert all(trainer[key] == container[key] for key in ("image", "command", "env"))
    (node,) = spec["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    template = node["template"]["spec"]["template"]
    assert template["metadata"] == expected["metadata"] and template["spec"]["volumes"] == expected["spec"]["volumes"]
    assert template["spec"]["containers"][0]["volumeMounts"] == container["volumeMounts"]
    assert spec["runtimeRef"] == {"kind": "ClusterTrainingRuntime", "name": "torch-distributed"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["cluster.env={HF_TOKEN: abc}"], "looks like a credential"),
        (["cluster.volumes={/workspace: other}"], "Set cluster.volume instead"),
        (["cluster.mount_path=work"], "should be an absolute path"),
        (["cluster.volumes={/a: {name: tmp, hostPath: {path: /a}}}"], "have the name 'tmp'"),
        (["cluster.volumes={data: other}"], "such as /mnt/data"),
        (["network.attachments=a/b/c"], "[NAMESPACE/]NAME[@INTERFACE]"),
        (["cluster.pod_patch={nodeSelector: {a: b}}"], "only `metadata` and `spec`"),
        (["cluster.pod_patch={spec: null}"], "spec.containers as a list"),
        (["cluster.pod_patch={spec: {containers: {name: pytorch}}}"], "spec.containers as a list"),
        (["cluster.pod_patch={spec: {containers: [{name: main, tty: true}]}}"], "The nodes' own is 'pytorch'"),
        ([TRAINJOB, "cluster.pod_patch={spec: {containers: [{name: a, image: b}]}}"], "cannot add the container 'a'"),
        ([TRAINJOB, "cluster.pod_patch={spec: {hostNetwork: true}}"], "hostNetwork, which cluster.pod_patch asks"),
        ([TRAINJOB, "cluster.priority_class=high"], "which cluster.priority_class asks for"),
        ([TRAINJOB, "cluster.secrets=tracking"], "which cluster.secrets asks for"),
    ],
)
def test_what_cannot_be_sent_is_refused(settings, words):
    with pytest.raises(InputError, match=re.escape(words)):
        render(*settings)


_NAMES = st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="/."), min_size=1, max_size=50)


@given(st.sets(_NAMES | st.text("aA-_ 7", min_size=1, max_size=120), min_size=2, max_size=6))
def test_any_run_name_gives_a_valid_and_distinct_job(names):
    settings, space = load("quickstart", []), Workspace.at("workspace")
    jobs = [job_for(space.run(name).attempt("evaluate-999"), settings) for name in names]
    assert len({job.name for job in jobs}) == len(names)
    for job in jobs:
        for suffix in ("-worker-4094", "-node-0-4095-abcde"):  # the longest that each operator adds
            assert re.fullmatch(r"[a-z][-a-z0-9]{0,61}[a-z0-9]", job.name + suffix)
        assert re.fullmatch(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", pod.labels(job)["trainlane/run"], re.ASCII)


def setup(**options):
    return {thing["kind"]: thing for thing in yaml.safe_load_all(client.setup(**options))}


def test_setup_grants_no_more_than_is_used():
    things = setup(namespace="ml", secrets=["data"], service_accounts=["pipeline-runner-dspa"], storage_class="nfs")
    assert things.keys() == {"PersistentVolumeClaim", "Job", "Role", "RoleBinding"}
    assert {thing["metadata"]["namespace"] for thing in things.values()} == {"ml"}
    claim, rules = things["PersistentVolumeClaim"]["spec"], things["Role"]["rules"]
    assert (claim["accessModes"], claim["storageClassName"]) == (["ReadWriteMany"], "nfs")
    assert things["RoleBinding"]["subjects"] == [{"kind": "ServiceAccount", "name": "pipeline-runner-dspa"}]
    writable = [rule["resources"] for rule in rules if set(rule["verbs"]) - {"get", "list"}]
    assert writable == [["pytorchjobs"], ["trainjobs"]]
    assert [rule["resourceNames"] for rule in rules if rule["resources"] == ["secrets"]] == [["data"]]


def test_setup_makes_an_account_by_default_and_a_runtime_on_request():
    assert "ServiceAccount" in setup() and "secrets" not in client.setup() and "TrainingRuntime" not in setup()
    (node,) = setup(trainjob=True)["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    job = node["template"]["spec"]
    assert (job["backoffLimit"], job["template"]["spec"]["restartPolicy"]) == (0, "Never")


@pytest.mark.parametrize("wrong", [{"size": "200GB"}, {"volume": "My_Claim"}, {"namespace": "a.b"}, {"secrets": [""]}])
def test_setup_refuses_what_kubectl_would(wrong):
    with pytest.raises(InputError, match=f"--{next(iter(wrong)).removesuffix('s')} is"):
        client.setup(**wrong)
