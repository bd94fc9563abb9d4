"""`trainlane import`: a manifest, turned into a recipe and rendered again."""

import json

import pytest
import yaml

from tests.support.command import ROOT, trainlane
from trainlane import client
from trainlane.compat import manifest
from trainlane.errors import InputError
from trainlane.settings import load

MANIFESTS = ROOT / "tests/manifests"


def essentials(text):
    """What the cluster makes of each role's pod."""
    (job,) = (document for document in yaml.safe_load_all(text) if document["kind"] == "PyTorchJob")
    found = {}
    for role, replica in job["spec"]["pytorchReplicaSpecs"].items():
        spec, annotations = replica["template"]["spec"], replica["template"]["metadata"]["annotations"]
        (container,) = spec["containers"]
        sources = {volume.pop("name"): volume for volume in map(dict, spec["volumes"])}
        limits = container["resources"]["limits"]
        requests = limits | container["resources"].get("requests", {})
        found |= {
            (role, "replicas"): replica["replicas"],
            (role, "networks"): json.loads(annotations["k8s.v1.cni.cncf.io/networks"]),
            (role, "capabilities"): container["securityContext"].get("capabilities", {}).get("add"),
            **{(role, name): spec.get(name) for name in ("nodeSelector", "tolerations", "serviceAccountName")},
            **{(role, name): (str(requests[name]), str(limit)) for name, limit in limits.items()},
            **{(role, e["name"]): e["value"] for e in container["env"] if e["name"].startswith("NCCL_")},
            **{(role, m["mountPath"]): (sources[m["name"]], m.get("readOnly")) for m in container["volumeMounts"]},
        }
    return found


def imported(tmp_path, name="resnet", old="", new=""):
    text = (MANIFESTS / f"{name}.yaml").read_text()
    assert old in text
    (tmp_path / "job.yaml").write_text(text.replace(old, new))
    return manifest.convert(tmp_path / "job.yaml")


@pytest.mark.parametrize("name", ["resnet", "lora"])
def test_rendered_again_it_keeps_its_networks_resources_volumes_and_nccl_values(tmp_path, name):
    before = essentials((MANIFESTS / f"{name}.yaml").read_text())
    after = essentials(client.render(imported(tmp_path, name).recipe))
    assert len(before) > 20 and {key: after.get(key) for key in before} == before


def test_the_command_prints_the_recipe_and_lists_what_is_left():
    done = trainlane("import", MANIFESTS / "resnet.yaml")
    settings = load(done.stdout)
    assert (settings.model.name, settings.data.source, settings.cluster.volume) == (
        "resnet50",
        "./cifar",
        "shared-data",
    )
    assert (settings.train.batch_size, settings.train.epochs, settings.cluster.world_size) == (128, 4, 6)
    assert settings.cluster.env["NCCL_IB_TC"] == "106" and settings.cluster.max_restarts == 5
    for left in ("privileged", "template.spec.hostIPC", "pip install psutil", "tee train.log"):
        assert left in done.stderr and left in done.stdout


def test_variables_become_settings_and_no_credential_is_copied(tmp_path):
    made = imported(tmp_path, "lora")
    settings = load(made.recipe)
    assert (settings.task, settings.data.source, settings.lora.rank) == ("causal-lm", "./rows.jsonl", 16)
    assert (settings.train.parallelism, settings.network.rdma, settings.cluster.queue) == ("hybrid", "require", "team")
    assert settings.cluster.secrets == ["hub"] and "made-up-key" not in made.recipe
    assert all(left in str(made.notes) for left in ("WANDB_API_KEY", "ServiceAccount", "imagePullPolicy"))


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("[python, -u, /opt/mnist.py, --epochs, 3]", ["/opt/mnist.py", "--epochs", "3"]),
        (
            "[torchrun, --standalone, --nproc-per-node, 4, -m, my.train, $(SHARED_PATH)]",
            ["-m", "my.train", "/mnt/storage"],
        ),
        (
            "[sh, -c, 'python -m pip install x && exec python3 -m torch.distributed.run /a.py \"b c\"']",
            ["/a.py", "b c"],
        ),
    ],
)
def test_a_program_of_ones_own_becomes_the_script(tmp_path, command, script):
    settings = load(imported(tmp_path, "lora", "imagePullPolicy: Always", f"command: {command}").recipe)
    assert settings.train.script == script and settings.cluster.env["LORA_R"] == "16"


def test_a_network_with_more_than_a_name_stays_as_written(tmp_path):
    made = imported(tmp_path, "resnet", '"namespace": "default"', '"ips": ["10.1.0.2/24"]')
    assert essentials(client.render(made.recipe))["Worker", "networks"][0]["ips"] == ["10.1.0.2/24"]


def test_a_master_that_differs_is_mentioned(tmp_path):
    own = "template: {spec: {containers: [{name: pytorch, image: other, command: [python, /a.py]}]}}"
    assert "containers.pytorch.image" in str(imported(tmp_path, "resnet", "template: *pod", own).notes)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("resnet", "kind: PyTorchJob", "kind: TFJob", "it holds TFJob"),
        ("resnet", "replicas: 2", "replicas: two", "Worker.replicas should be a whole number"),
        ("resnet", "memory: 64Gi", "memory: plenty", "'plenty'.*not a quantity"),
        ("resnet", "{name: shm,", "{name: shared,", "'shared', which is not among"),
        ("resnet", '"default"}]', '"default"', "not a JSON list"),
        ("lora", "  name: lora", "\tname: lora", "line 9 is not valid YAML"),
        ("lora", '"16"', '"-1"', "lora.rank"),
    ],
)
def test_a_faulty_manifest_gets_one_message(tmp_path, name, old, new, message):
    with pytest.raises(InputError, match=message):
        imported(tmp_path, name, old, new)
