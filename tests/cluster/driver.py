"""A fake for the KFP server: runs the tasks of a compiled pipeline as pods, as the file describes them."""

import contextlib
import graphlib
import json
import re
import secrets
import signal
import time
import uuid

import psutil
import yaml

from tests.cluster.api import state, wait_for
from tests.cluster.project import ACCOUNT, brief, restricted
from trainlane.pipelines import COMPILED

_PLACEHOLDER = re.compile(r"\{\{\$\.inputs\.parameters\['(.+)'\]\}\}")
_TYPES = {"STRING": str, "NUMBER_INTEGER": int, "NUMBER_DOUBLE": float, "BOOLEAN": bool}


class Step:
    """One try at a task."""

    def __init__(self, project, pod, output):
        self.project, self.pod, self.output = project, pod, output
        self.has_succeeded = False

    def log(self):
        return self.project.log(self.pod)

    def _phase(self):
        return self.project.api.get(self.project.path("Pod", self.pod))["status"]["phase"]

    def is_alive(self):
        return self._phase() in ("Pending", "Running")

    def wait_until_said(self, text, times=1):
        wait_for(lambda: self._phase() != "Pending" and (self.log().count(text) >= times or not self.is_alive()))
        assert self.log().count(text) >= times, self.log()

    def finish(self, code=0):
        """Wait for the end, and give the log."""
        actual, log = self.project.end_of(self.pod), self.log()
        assert actual == code and "Its log has the traceback" not in log, f"exit code {actual}:\n{brief(log)}"
        self.has_succeeded = code == 0
        return log

    def error(self, code=1):
        """Wait for the step to fail, and give its message."""
        message = "\n".join(re.findall(rf"(?m)^\[trainlane error {code}\] (.*)", self.finish(code)))
        print(message)
        return message

    def send(self, number):
        """Signal the container's first process, as the kubelet does, but leave the pod in place, as Argo does."""
        (process,) = (p for p in self.project.processes("kfp.dsl.executor_main") if self.pod in p.environ().values())
        process.send_signal(number)

    def evict(self):
        """As a drain does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.pod}}
        self.project.api.send("POST", self.project.path("Pod", f"{self.pod}/eviction"), eviction)
        wait_for(lambda: not self.project.api.get(self.project.path("Pod", self.pod)))

    def terminate(self):
        """On KFP's Terminate, the container ends a second after SIGTERM, whatever the step does."""
        self.send(signal.SIGTERM)
        time.sleep(1)
        with contextlib.suppress(ValueError, psutil.NoSuchProcess):
            self.send(signal.SIGKILL)

    def kill(self):
        self.send(signal.SIGKILL)
        assert self.project.end_of(self.pod) == 137


class PipelineRun:
    def __init__(self, project, file=COMPILED, **arguments):
        self.project, self.id = project, str(uuid.uuid4())
        self._spec, *platforms = yaml.safe_load_all(file.read_text())
        self._platform = platforms[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"] if platforms else {}
        self._tasks = self._spec["root"]["dag"]["tasks"]
        declared = self._spec["root"]["inputDefinitions"]["parameters"]
        for key, value in arguments.items():
            assert isinstance(value, _TYPES[declared[key]["parameterType"]]), key
        self._arguments = {key: definition.get("defaultValue") for key, definition in declared.items()} | arguments
        self.steps = {}
        # It stands for Argo's Workflow, which owns the steps' pods.
        workflow = project.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self.id}})
        self._owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": self.id, "uid": workflow["metadata"]["uid"]}

    def delete(self):
        self.project.api.delete(self.project.path("ConfigMap", self.id))

    def run(self, before=None):
        """Run all tasks that have not been started, or those before this one."""
        graph = {name: task.get("dependentTasks", []) for name, task in self._tasks.items()}
        for name in graphlib.TopologicalSorter(graph).static_order():
            if name == before:
                break
            step = self.steps.get(name) or self.start(name)
            assert step.has_succeeded or "Traceback" not in step.finish(), brief(step.log())
        return self

    def reach(self, name):
        """Run up to a task, and start it."""
        return self.run(before=name).start(name)

    def outputs(self, name):
        return json.loads(self.steps[name].output.read_text())

    def start(self, name):
        """Start a task's pod. Doing so again is a retry."""
        task, pod = self._tasks[name], f"{name}-{secrets.token_hex(4)}"
        component = self._spec["components"][task["componentRef"]["name"]]
        label = component["executorLabel"]
        given = self._spec["deploymentSpec"]["executors"][label]["container"]
        inputs = {key: self._value(source) for key, source in task.get("inputs", {}).get("parameters", {}).items()}
        request = json.dumps(self._executor_input(task, component, inputs, pod))

        def fill(text):
            return request if text == "{{$}}" else inputs[match[1]] if (match := _PLACEHOLDER.fullmatch(text)) else text

        fields = {"KFP_POD_NAME": "metadata.name", "KFP_POD_UID": "metadata.uid"}
        container = {
            "name": "main",
            "image": fill(given["image"]),
            "command": [fill(part) for part in (*given["command"], *given["args"])],
            "env": [*given.get("env", []), *(_from_field(key, path) for key, path in fields.items())],
            "resources": _resources(given.get("resources", {})),
            "volumeMounts": [{"name": "kfp-scratch", "mountPath": "/tmp"}],  # KFP itself cannot run without it
        }
        spec = {
            "serviceAccountName": ACCOUNT,
            "restartPolicy": "Never",
            "containers": [container],
            "volumes": [{"name": "kfp-scratch", "emptyDir": {}}],
        }
        self._apply_platform(self._platform.get(label, {}), spec)
        metadata = {"name": pod, "labels": {"pipeline/runid": self.id}, "ownerReferences": [self._owner]}
        self.project.admit(metadata, restricted(spec))
        self.steps[name] = Step(self.project, pod, state() / "artifacts" / pod / "output.json")
        return self.steps[name]

    def _value(self, source):
        if "componentInputParameter" in source:
            return self._arguments[source["componentInputParameter"]]
        if output := source.get("taskOutputParameter"):
            return self.outputs(output["producerTask"])["parameterValues"][output["outputParameterKey"]]
        return source["runtimeValue"]["constant"]

    def _executor_input(self, task, component, inputs, pod):
        """Every container has the artifacts' folder at /minio, so nothing needs to be uploaded."""
        taken, made = component.get("inputDefinitions", {}), component.get("outputDefinitions", {})
        artifacts = {}
        for key, source in task.get("inputs", {}).get("artifacts", {}).items():
            source = source["taskOutputArtifact"]
            (artifact,) = self.outputs(source["producerTask"])["artifacts"][source["outputArtifactKey"]]["artifacts"]
            artifacts[key] = {"artifacts": [artifact | {"type": taken["artifacts"][key]["artifactType"]}]}
        return {
            "inputs": {"parameterValues": {key: inputs[key] for key in taken["parameters"]}, "artifacts": artifacts},
            "outputs": {
                "parameters": {key: {"outputFile": f"/tmp/kfp/outputs/{key}"} for key in made.get("parameters", {})},
                "artifacts": {
                    key: {"artifacts": [{"name": key, "type": kind["artifactType"], "uri": f"minio://{pod}/{key}"}]}
                    for key, kind in made.get("artifacts", {}).items()
                },
                "outputFile": f"/minio/{pod}/output.json",
            },
        }

    def _apply_platform(self, platform, spec):
        (container,) = spec["containers"]
        assert platform.keys() <= {"pvcMount", "fieldPathAsEnv"}, f"this fake does not know all of {[*platform]}"
        for mount in platform.get("pvcMount", []):
            claim = mount.get("constant") or self._value(mount["pvcNameParameter"])
            spec["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
            container["volumeMounts"].append({"name": claim, "mountPath": mount["mountPath"]})
        container["env"] += [_from_field(e["name"], e["fieldPath"]) for e in platform.get("fieldPathAsEnv", [])]


def _from_field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _resources(given):
    fields = {"cpuRequest": ("cpu", ""), "memoryRequest": ("memory", "G")}
    return {"requests": {fields[key][0]: f"{amount}{fields[key][1]}" for key, amount in given.items()}}
