"""What `render` prints passes the strict dry run, and so do the pods that the operator would make of it."""

import pytest
import yaml

from tests.cluster.api import IMAGE, Refused
from tests.cluster.pytorchjobs import PyTorchJobs, replicas
from trainlane import client


def dry_run(project, *overrides, name="check"):
    job = yaml.safe_load(client.render("quickstart", [f"cluster.image={IMAGE}", *overrides], name=name))
    accepted = project.create(job, dryRun="All")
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
    fabric = ["network.attachments=[fabric/roce@net1]", "network.rdma_resource=rdma/hca"]
    _, pods = dry_run(empty_project, *fabric, *(f"cluster.{key}={value}" for key, value in settings.items()))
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
