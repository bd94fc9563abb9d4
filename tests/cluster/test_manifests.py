"""What `render` prints passes the strict dry run, and so do the pods that the operator would make of it."""

import itertools
import json

import pytest
import yaml

from tests.cluster.api import IMAGE, Refused, control_plane, wait_for
from tests.cluster.project import CLAIM
from tests.cluster.pytorchjobs import PyTorchJobs, replicas
from tests.cluster.trainjobs import TrainJobs
from trainlane import client
from trainlane.launch import sriov
from trainlane.launch.base import job_for
from trainlane.launch.registry import launcher_for
from trainlane.settings import load

TRAINJOB = "cluster.launcher=trainjob"


def render(*overrides, name="check"):
    return yaml.safe_load(client.render("quickstart", [f"cluster.image={IMAGE}", *overrides], name=name))


def dry_run(project, *overrides, name="check"):
    accepted = project.create(render(*overrides, name=name), dryRun="All")
    ranks = {0, len(replicas(accepted)) - 1}
    return accepted, [project.admit(*PyTorchJobs(project).pod(accepted, rank), dryRun="All") for rank in ranks]


@pytest.mark.parametrize("nodes", [1, 2, 64])
@pytest.mark.parametrize("accelerator", ["cpu", "nvidia", "amd"])
def test_each_accelerator_and_size(empty_project, accelerator, nodes):
    settings = [f"cluster.accelerator={accelerator}", f"cluster.nodes={nodes}", "cluster.procs_per_node=8"]
    job, pods = dry_run(empty_project, *settings)
    assert len(replicas(job)) == nodes
    for pod in pods:
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        gpus = {name: count for name, count in limits.items() if "/" in name}
        assert gpus == ({} if accelerator == "cpu" else {f"{accelerator}.com/gpu": "8"})


def test_every_setting_of_the_pod_at_once(empty_project):
    term = "{matchExpressions: [{key: zone, operator: In, values: [a]}]}"
    preference = f"{{preferredDuringSchedulingIgnoredDuringExecution: [{{weight: 5, preference: {term}}}]}}"
    settings = {
        "cpus": "1500m",
        "shm": "300Mi",
        "resources": "{ephemeral-storage: 10Gi}",
        "queue": "research",
        "priority_class": "system-cluster-critical",
        "node_selector": "{pool: 7}",
        "tolerations": "[{key: gpu, operator: Exists, effect: NoExecute, tolerationSeconds: 30}]",
        "affinity": f"{{nodeAffinity: {preference}}}",
        "labels": "{team: vision}",
        "annotations": "{note: true}",
        "service_account": "default",
        "pull_secrets": "registry",
        "secrets": "tracking",
        "env": "{NCCL_DEBUG: INFO}",
        "volumes": "{/mnt/data: data, /mnt/same: trainlane, /etc/ca: {configMap: {name: ca}, readOnly: true}}",
        "pod_patch": "{spec: {containers: [{name: pytorch, imagePullPolicy: Always}]}}",
    }
    _, pods = dry_run(empty_project, *(f"cluster.{key}={value}" for key, value in settings.items()))
    for pod in pods:
        assert pod["spec"]["containers"][0]["imagePullPolicy"] == "Always" and pod["spec"]["priority"] > 0
        assert pod["spec"]["nodeSelector"] == {"pool": "7"} and pod["metadata"]["labels"]["team"] == "vision"


def test_any_run_name_gives_valid_names(empty_project):
    names = ["007", "---", "A b", "a-b", "a_b", "训练", "x" * 200, "x" * 199]
    made = [dry_run(empty_project, "cluster.nodes=4096", name=name)[1][-1]["metadata"]["name"] for name in names]
    assert len(set(made)) == len(names)
    for name in made:  # a service's name has the strictest rules
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"clusterIP": "None"}}
        empty_project.create(service, dryRun="All")


def test_the_dry_run_is_strict_and_the_namespace_restricted(empty_project):
    with pytest.raises(Refused, match="unknown field"):
        dry_run(empty_project, "cluster.pod_patch={spec: {nodeSelecter: {a: b}}}")
    with pytest.raises(Refused, match="violates PodSecurity"):
        dry_run(empty_project, "cluster.pod_patch={spec: {securityContext: null}}")


def test_the_fabric_is_on_every_replica(empty_project):
    fabric = ["network.attachments=[roce-a,fabric/roce-b@rail1]", "network.rdma_resource=[openshift.io/a,rdma/b=2]"]
    job = render(*fabric, "cluster.nodes=3")
    pods = [empty_project.admit(*PyTorchJobs(empty_project).pod(job, rank), dryRun="All") for rank in range(3)]
    pods.append(trainjob_pod(empty_project, empty_project.create(render(*fabric, TRAINJOB), dryRun="All")))
    for pod in pods:
        networks = json.loads(pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"])
        assert networks == [{"name": "roce-a"}, {"name": "roce-b", "namespace": "fabric", "interface": "rail1"}]
        assert pod["spec"]["containers"][0]["resources"]["limits"].items() >= {("openshift.io/a", "1"), ("rdma/b", "2")}


def test_the_sriov_objects(empty_project):
    ports = ["ens1f0=192.168.1.0/24", "ens2f0=fd00:2::/64,vlan=7"]
    things = list(yaml.safe_load_all(sriov.render(ports, namespace="ml", operator_namespace=empty_project.name)))
    assert [thing["kind"] for thing in things] == ["SriovNetworkNodePolicy", "SriovNetwork"] * 2
    for thing in things:
        assert empty_project.create(thing, dryRun="All")["spec"].items() >= thing["spec"].items()
        with pytest.raises(Refused, match="unknown field"):
            empty_project.create(thing | {"spec": thing["spec"] | {"isRDMA": True}}, dryRun="All")


def trainjob_pod(project, job):
    template = project.create(TrainJobs(project).indexed_job(job), dryRun="All")["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", **template}
    pod["metadata"]["name"] = "node"
    return project.create(pod, dryRun="All")


@pytest.mark.alone
@pytest.mark.parametrize(("release", "form"), [("2.1", "podTemplateOverrides"), ("2.3", "runtimePatches")])
def test_trainjobs_take_the_form_of_the_cluster(project, monkeypatch, tmp_path, release, form):
    """The launcher itself sends these, with the rights of the service account. Nothing makes pods of them."""
    monkeypatch.setenv("KUBECONFIG", project.kubeconfig(tmp_path / "config"))
    control_plane("apply-crd", f"trainjobs-v{release}")
    wait_for(lambda: f'"{form}"' in json.dumps(project.api.get(f"/openapi/v3/apis/{TrainJobs.version}")))
    given = [TRAINJOB, f"cluster.image={IMAGE}", f"cluster.volume={CLAIM}", "cluster.procs_per_node=8"]
    given += ["cluster.queue=research", "cluster.node_selector={pool: a}", "cluster.tolerations=[{operator: Exists}]"]
    try:
        for accelerator, nodes in itertools.product(["cpu", "nvidia", "amd"], [1, 2, 64]):
            settings = load("quickstart", [*given, f"cluster.accelerator={accelerator}", f"cluster.nodes={nodes}"])
            job = job_for(project.space.run(f"{accelerator}-{nodes}").attempt("train-1"), settings)
            launcher_for(settings).submit(job)
            sent = project.api.get(TrainJobs(project).path(job.name))
            assert form in sent["spec"] and sent["spec"]["trainer"]["numNodes"] == nodes
            spec = trainjob_pod(project, sent)["spec"]
            limits = spec["containers"][0]["resources"]["limits"]
            assert limits.get(f"{accelerator}.com/gpu") == (None if accelerator == "cpu" else "8")
            assert spec["restartPolicy"] == "Never" and spec["nodeSelector"] == {"pool": "a"}
            assert {"workspace", "shm", "tmp"} <= {volume["name"] for volume in spec["volumes"]}
        if release == "2.3":  # which `render` assumes
            shown = yaml.safe_load(launcher_for(settings).render(job))["spec"]
            assert shown[form] == sent["spec"][form] and shown["trainer"] == sent["spec"]["trainer"]
    finally:
        project.api.delete(TrainJobs(project).path())
        control_plane("apply-crd", "trainjobs")
