"""`trainlane import` keeps each field of a manifest, or lists what became of it."""

import dataclasses

import pytest
import yaml

from tests.support.command import ROOT
from tests.support.manifest_oracle import silent_changes
from trainlane import client
from trainlane.client import cluster
from trainlane.compat import manifest
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.stages import own_code
from trainlane.workspace import Workspace

MANIFESTS = ROOT / "tests/manifests"
FIT = ["torchrun", "/app/fit.py"]


def job(pod=(), spec=(), **container):
    containers = [{"name": "pytorch", "image": "registry.example/a:1", "command": FIT, **container}]
    worker = {"replicas": 2, "template": {"spec": {"containers": containers, **dict(pod)}}}
    whole = {"pytorchReplicaSpecs": {"Worker": worker}, **dict(spec)}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "a"}, "spec": whole}


def gpus(count):
    return {"limits": {"nvidia.com/gpu": count}}


def claim_at(path, **options):
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    return {"pod": {"volumes": volumes}, "volumeMounts": [{"name": "v", "mountPath": path, **options}]}


class Import:
    def __init__(self, folder, document):
        self.text = document if isinstance(document, str) else yaml.safe_dump(document)
        (folder / "job.yaml").write_text(self.text)
        self.made = manifest.convert(folder / "job.yaml")
        self.notes, self.settings = "\n".join(self.made.notes), load(self.made.recipe)
        self.job = yaml.safe_load(client.render(self.made.recipe))
        self.pod = self.job["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
        (self.container,) = self.pod["containers"]
        volumes = {volume["name"]: volume for volume in self.pod["volumes"]}
        self.mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in self.container["volumeMounts"]}


@pytest.fixture
def imported(tmp_path):
    def checked(document):
        done = Import(tmp_path, document)
        assert silent_changes(done.text, done.made) == []
        return done

    return checked


@pytest.mark.parametrize("name", ["resnet", "lora", "script"])
def test_nothing_changes_silently_and_the_oracle_would_notice(imported, name):
    done = imported((MANIFESTS / f"{name}.yaml").read_text())
    unsaid = silent_changes(done.text, dataclasses.replace(done.made, notes=[]))
    assert {"securityContext.allowPrivilegeEscalation", "env.HOME", "command", "metadata.name"} <= set(unsaid)
    altered = dataclasses.replace(done.made, recipe=done.made.recipe.replace("registry.example", "other.example"))
    assert silent_changes(done.text, altered) == ["image"]


def test_the_oracle_would_notice_a_lost_option(imported):
    done = imported(job(args=["--epochs", "7"]))
    altered = dataclasses.replace(done.made, recipe=done.made.recipe.replace("--epochs", "--epochs-x"))
    assert silent_changes(done.text, altered) == ["command.--epochs"]


def test_what_can_be_kept_is_kept(imported):
    done = imported((MANIFESTS / "script.yaml").read_text())
    unsaid = silent_changes(done.text, dataclasses.replace(done.made, notes=[]))
    kept = ("resources", "workingDir", "env.POD", "env.LOG", "env.HF_HOME", "env.EMPTY", "env.LITERAL", "runAsUser")
    kept += ("/data", "/scratch", "/cache", "/host", "/keys", "fsGroup", "tolerations", "networks", "automount")
    added = "template.spec.securityContext.fsGroupChangePolicy"
    assert [path for path in unsaid if any(word in path for word in kept)] == [added]
    assert done.settings.train.script == ["/workspace/ranker/fit.py", "--tag", "1.10", "--price", "$5"]
    assert [entry["name"] for entry in done.container["env"][-3:]] == ["POD", "LOG", "HF_HOME"]
    assert done.container["env"][-2]["value"] == "/data/$(POD).log"  # not escaped
    assert done.settings.cluster.max_restarts == 9


def mappings(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings(item)


def test_a_field_that_nobody_has_heard_of_is_kept_or_listed_wherever_it_stands(tmp_path):
    whole = yaml.safe_load((MANIFESTS / "script.yaml").read_text())
    whole["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"].pop("initContainers")
    places = list(mappings(whole))
    for number, place in enumerate(places):
        place[f"odd{number}x"] = "7"
    done = Import(tmp_path, whole)
    left_whole = [line.partition(": ")[0].split(", ") for line in done.made.notes if ": left out" in line]
    assert len(places) > 50 and any("template.spec.containers" in names for names in left_whole)
    # What is neither rendered nor named lies within a part that is listed as a whole.
    within = (
        "elasticPolicy",
        "schedulingPolicy",
        "exporter",
        "ports",
        "livenessProbe",
        "configMapRef",
        "spare",
        "RANK",
    )
    for number, place in enumerate(places):
        if f"odd{number}x" not in done.notes + str(done.job):
            parents = [m for m in places if any(inner is place for inner in mappings(m))]
            names = {key for m in parents for key in m if any(inner is place for inner in mappings(m[key]))}
            assert {*names, *(m.get("name") for m in parents), *place} & set(within), place


def test_each_field_of_the_master_alone_is_listed(imported):
    whole = job(resources=gpus(2), env=[{"name": "A", "value": "1"}])
    master = job(tty=True)["spec"]["pytorchReplicaSpecs"]["Worker"]
    whole["spec"]["pytorchReplicaSpecs"]["Master"] = master | {"replicas": 1}
    (note,) = (note for note in imported(whole).made.notes if "Master's own" in note)
    assert all(name in note for name in ("pytorch.tty", "pytorch.resources", "pytorch.env"))


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["torchrun", "/workspace/fit.py"]},
        {"command": ["python", "fit.py"]},  # the image's working folder may be /workspace
        {"command": ["torchrun", "/workspace/fit.py"], **claim_at("/data")},
        {"command": ["torchrun", "/workspace/fit.py"], **claim_at("/workspace/out")},
        claim_at("/data", subPath="ada"),
        claim_at("/data", readOnly=True),
        claim_at("/tmp"),
    ],
)
def test_the_workspace_does_not_hide_a_script_in_the_image(imported, fields):
    done = imported(job(**fields))
    place = done.settings.cluster.mount_path
    assert "/workspace" not in done.mounts and "persistentVolumeClaim" in done.mounts[place]
    assert done.container["command"][-1].startswith(f"{place}/runs/")


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["torchrun", "/workspace/nowhere/fit.py"]},
        {"command": ["torchrun", "/nowhere/fit.py"], **claim_at("/nowhere")},
        {"command": ["torchrun", "/nowhere/fit.py"], **claim_at("/nowhere", readOnly=True)},
    ],
)
def test_a_submitted_recipe_may_name_a_script_that_only_the_nodes_see(imported, tmp_path, fields):
    submitted = load(cluster.recipe_text(cluster.for_pipeline(imported(job(**fields)).made.recipe, (), "", "")))
    located = own_code.locate(submitted, Workspace.at(tmp_path), [tmp_path])
    assert (located.train.script, located.train.code) == (fields["command"][1:], "")


def test_what_the_job_had_at_the_workspaces_usual_place_stays(imported):
    assert imported(job(**claim_at("/workspace"))).settings.cluster.mount_path == "/workspace"
    pod = {"volumes": [{"name": "v", "configMap": {"name": "code"}}]}
    command = ["torchrun", "main.py", "--data_path=/workspace/a"]
    done = imported(job(pod, command=command, volumeMounts=[{"name": "v", "mountPath": "/workspace"}]))
    assert "configMap" in done.mounts["/workspace"] and "PVC hides from the steps" in done.notes


@pytest.mark.parametrize(
    ("given", "requests", "limits"),
    [
        ({"requests": {"cpu": "100m", "memory": "1Gi"}}, {"cpu": "100m", "memory": "1Gi"}, {}),
        ({"requests": {"cpu": 1}, "limits": {"memory": "1Gi"}}, {"cpu": "1", "memory": "1Gi"}, {"memory": "1Gi"}),
        ({"requests": {"cpu": 0}, "limits": {"cpu": 2}}, {"cpu": "0"}, {"cpu": "2"}),
        ({"limits": {"nvidia.com/gpu": None, "rdma/a": 0}}, {}, {}),
        ({}, {}, {}),
    ],
)
def test_requests_and_limits_stay_what_they_were(imported, given, requests, limits):
    done = imported(job(resources=given))
    assert done.container["resources"] == {"requests": requests, "limits": limits}
    trainer = yaml.safe_load(client.render(done.made.recipe, ["cluster.launcher=trainjob"]))["spec"]["trainer"]
    assert trainer["resourcesPerNode"] == done.container["resources"]


@pytest.mark.parametrize(
    ("command", "spec", "processes", "said"),
    [
        ("python", {}, 1, "one process, with 4 GPUs"),
        ("python", {"nprocPerNode": "4"}, 1, "one process, with 4 GPUs"),
        ("torchrun", {}, 4, "4 processes on each node"),
        ("torchrun", {"nprocPerNode": "2"}, 2, "2 processes on each node"),
        ("torchrun", {"elasticPolicy": {"nProcPerNode": 2}}, 2, "2 processes on each node"),
        ("torchrun --nproc 1 -r 3 --standalone", {"nprocPerNode": "2"}, 1, "`-r 3`, `--standalone`: not passed on"),
        ("torchrun --nproc-per-node=$(N)", {}, 4, "processes is `$(N)`"),
        ("python -W ignore -m torch.distributed.launch --nproc_per_node 2", {}, 2, "--local_rank"),
        ("accelerate launch --multi_gpu --num_processes 8", {}, 4, "torchrun replaces accelerate"),
        ("accelerate launch --num_processes=4 --num_machines 2 --use_fsdp", {}, 2, "`--use_fsdp`"),
        ("python -m accelerate.commands.launch --config_file a.yaml", {}, 4, "`--config_file a.yaml`"),
        ("deepspeed --num_gpus 2", {}, 2, "torchrun replaces deepspeed"),
        ("mpirun -np 8 -x A python -u", {}, 4, "was left to mpirun"),
        ("composer -n 4", {}, 4, "torchrun replaces composer"),
        ("conda run -n ml torchrun --nproc-per-node 2", {}, 2, "`conda run -n ml` before the program"),
        ("uv run", {}, 1, "`uv run` before the program"),
        ("/entry.sh python", {}, 1, "`/entry.sh` before the program"),
        ("env -u A timeout 1h python3.12", {}, 1, "timeout 1h` before the program"),
    ],
)
def test_the_program_starts_as_often_as_it_did_and_keeps_its_gpus(imported, command, spec, processes, said):
    done = imported(job(spec=spec, command=[*command.split(), "/app/tune.py", "--epochs", "7"], resources=gpus(4)))
    assert done.settings.train.script == ["/app/tune.py", "--epochs", "7"] and said in done.notes
    assert done.job["spec"]["nprocPerNode"] == str(processes)
    assert done.container["resources"]["limits"] == {"nvidia.com/gpu": "4"}


def test_a_slice_of_a_gpu_is_a_gpu(imported):
    done = imported(job(resources={"limits": {"nvidia.com/mig-1g.10gb": 1}}))
    assert done.settings.cluster.accelerator == "nvidia"
    assert done.container["resources"]["limits"] == {"nvidia.com/mig-1g.10gb": "1"}


def test_arguments_for_the_images_entry_point_are_kept(imported):
    done = imported(job(command=None, args=["--backend", "gloo"]))
    assert done.settings.train.script == ["train.py", "--backend", "gloo"] and "replace train.py" in done.notes


SERVICE = {"kind": "Service", "metadata": {"name": "board"}}


@pytest.mark.parametrize(
    "inside",
    [
        {"spec": {"components": [{"template": SERVICE}, {"template": job()}]}},
        {"spec": {"resources": {"GenericItems": [{"generictemplate": job()}, {"generictemplate": SERVICE}]}}},
    ],
)
def test_a_job_is_taken_out_of_its_wrapper_with_its_queue(imported, inside):
    metadata = {"name": "w", "namespace": "ml", "labels": {"kueue.x-k8s.io/queue-name": "night"}}
    done = imported({"kind": "AppWrapper", "metadata": metadata, **inside})
    made = done.settings.cluster
    assert (made.nodes, made.namespace, made.queue) == (2, "ml", "night")
    assert "AppWrapper w around the job" in done.notes and "Service board: left out" in done.notes


def test_the_security_context_that_rendering_adds_is_listed_with_a_way_out(imported):
    done = imported(job())
    assert all(f"{field}" in done.notes for field in ("runAsNonRoot=true", "readOnlyRootFilesystem=true", "drop=[ALL]"))
    patch = "{spec: {securityContext: {runAsNonRoot: false}}}"
    assert patch in done.notes
    assert "runAsNonRoot: true" not in client.render(done.made.recipe, [f"cluster.pod_patch={patch}"])


@pytest.mark.parametrize(
    "fields", [{"securityContext": {"runAsUser": 0}}, {"pod": {"securityContext": {"runAsUser": 0}}}]
)
def test_a_job_that_asks_for_root_can_start(imported, fields):
    done = imported(job(**fields))
    effective = done.pod["securityContext"] | done.container["securityContext"]
    assert (effective["runAsUser"], effective["runAsNonRoot"]) == (0, False)


def test_the_working_folder_is_kept_under_either_kind(imported):
    done = imported(job(workingDir="/app", command=["python", "-m", "fit"]))
    assert done.container["workingDir"] == "/app" and "no longer looked for in /app" in done.notes
    trainer = yaml.safe_load(client.render(done.made.recipe, ["cluster.launcher=trainjob"]))["spec"]["trainer"]
    assert trainer["command"][3:5] == ["/app", "python3"] and "training operator" not in done.notes


def test_a_template_says_first_what_stands_in_for_its_numbers(imported):
    whole = job(resources={"limits": {"nvidia.com/gpu": "${GPUS}", "example.com/nic": "$NICS"}})
    whole["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = "$NODES"
    done = imported(whole)
    assert all(word in done.made.notes[0] for word in ("${GPUS}", "$NICS", "$NODES", "envsubst"))
    assert done.container["resources"]["limits"] == {"nvidia.com/gpu": "1"}


def test_a_variable_that_we_set_too_still_sees_those_before_it(imported):
    pod = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    cache = {"name": "TRITON_CACHE_DIR", "value": "/tmp/$(POD)"}
    assert imported(job(env=[pod, cache])).container["env"][-2:] == [pod, cache]


def test_only_a_variable_that_reaches_the_script_is_said_to(imported):
    values = {"TRAINING_SCRIPT": "/a.py", "SEED": "3", "LORA_R": "8", "PEFT_METHOD_ENABLED": "false"}
    done = imported(job(command=None, env=[{"name": name, "value": value} for name, value in values.items()]))
    assert done.settings.train.script[-2:] == ["--seed", "3"] and "env.SEED: now an option" in done.notes
    assert "env.LORA_R, env.PEFT_METHOD_ENABLED: left out" in done.notes


def test_a_credential_is_not_filled_in_or_shown(imported):
    secret = "made-up-9f8e7d6c"
    env = [{"name": "PGPASSWORD", "value": secret}, {"name": "DSN", "value": "$(PGPASSWORD)"}]
    whole = job(env=env, command=["sh", "-c", f"export HF_TOKEN={secret}; python /a.py $PGPASSWORD $HF_TOKEN $(DSN)"])
    whole["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": str(env)}
    done = imported(whole)
    assert secret not in done.made.recipe and "env.PGPASSWORD, env.HF_TOKEN: left out" in done.notes
    assert "env.DSN: kept, but it refers to $(PGPASSWORD)" in done.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (yaml.safe_dump_all([job(), job()]), "PyTorchJob a, PyTorchJob a. Put each in a file of its own"),
        ("kind: PyTorchJob\n{{- if .Values.a }}\n", "Helm or Jinja"),
        (yaml.safe_dump(job(args=[{"a": 1}])), r"args\[0\] should be text"),
        (yaml.safe_dump(job(resources=gpus("NaN"))), "not a quantity"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Import(tmp_path, text)
