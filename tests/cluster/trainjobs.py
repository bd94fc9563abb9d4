"""A fake for Kubeflow Trainer and JobSet. Like them it makes an indexed Job, whose controller is the real one."""

from tests.cluster.controller import Controller, holds

PREFIX = "jobset.sigs.k8s.io"
STOCK = {"template": {"spec": {"containers": [{"name": "node", "image": "pytorch/pytorch"}]}}}  # torch-distributed
_MERGE_KEYS = {"containers": "name", "volumes": "name", "env": "name", "volumeMounts": "mountPath"}


def strategic(base, patch, field=""):
    if isinstance(base, dict):
        return base | {key: strategic(base.get(key), value, key) for key, value in patch.items()}
    if base and (key := _MERGE_KEYS.get(field)):
        return [*strategic(*({item[key]: item for item in items} for items in (base, patch))).values()]
    return patch


def overrides(job):
    """What a TrainJob of either form lays over its runtime's pod. This checks what the webhook would."""
    if "podTemplateOverrides" in job["spec"]:
        (patch,) = job["spec"]["podTemplateOverrides"]
        assert patch["targetJobs"] == [{"name": "node"}]
        template = {key: patch[key] for key in ("metadata", "spec")}
    else:
        (patch,) = job["spec"]["runtimePatches"]
        (node,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
        assert node["name"] == "node" and "/" in patch["manager"]
        template = node["template"]["spec"]["template"]
    assert all(c["name"] == "node" and "env" not in c for c in template["spec"]["containers"])
    assert not any(variable["name"].startswith("PET_") for variable in job["spec"]["trainer"]["env"])
    return template


class TrainJobs(Controller):
    version, kind, job_label = "trainer.kubeflow.org/v1alpha1", "TrainJob", f"{PREFIX}/jobset-name"

    def reconcile(self, job, pods):
        name = job["metadata"]["name"]
        made = self.api.get(self.project.path("Job", f"{name}-node-0", "batch/v1"))
        if made is None:
            service = {"clusterIP": "None", "selector": {self.job_label: name}, "publishNotReadyAddresses": True}
            metadata = self.owned(job, {"name": name})
            self.project.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
            self.project.create(self.indexed_job(job))
        elif holds(made, "Complete"):
            self.set_condition(job, "Complete", "jobset completed successfully")
        elif holds(made, "Failed"):
            self.set_condition(job, "Failed", "jobset failed due to one or more job failures")

    def _runtime(self, reference):
        if reference["kind"] == "ClusterTrainingRuntime":
            assert reference["name"] == "torch-distributed"
            return STOCK
        runtime = self.api.get(self.project.path("TrainingRuntime", reference["name"], self.version))["spec"]
        (node,) = runtime["template"]["spec"]["replicatedJobs"]
        labels = node["template"]["metadata"]["labels"]
        assert "torch" in runtime["mlPolicy"] and labels["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
        return node["template"]["spec"]

    def indexed_job(self, job):
        name, trainer = job["metadata"]["name"], job["spec"]["trainer"]
        nodes = trainer["numNodes"]
        assert len(f"{name}-node-0-{nodes - 1}-abcde") <= 63
        variables = {
            "PET_NNODES": nodes,
            "PET_NPROC_PER_NODE": trainer["numProcPerNode"],
            "PET_MASTER_ADDR": f"{name}-node-0-0.{name}",
            "PET_MASTER_PORT": 29500,
        }
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        env = [*trainer["env"], *({"name": key, "value": str(value)} for key, value in variables.items())]
        container = {
            "name": "node",
            "image": trainer["image"],
            "command": trainer["command"],
            "resources": trainer["resourcesPerNode"],
            "env": [*env, {"name": "PET_NODE_RANK", "valueFrom": index}],
        }
        labels = {self.job_label: name, f"{PREFIX}/replicatedjob-name": "node"}
        spec = strategic(self._runtime(job["spec"]["runtimeRef"]), {"template": overrides(job)})
        pod = strategic(spec["template"], {"metadata": {"labels": labels}, "spec": {"containers": [container]}})
        pod["spec"] = self.project.admitted({"restartPolicy": "OnFailure", "subdomain": name} | pod["spec"])
        spec |= {"template": pod, "completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
        metadata = self.owned(job, {"name": f"{name}-node-0"})
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
