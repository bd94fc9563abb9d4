"""From the light install, as a user who has the project's `edit` role and has not mounted its PVC."""

import json
import os
import random
import signal
import subprocess

import pytest

from tests.cluster.api import IMAGE, control_plane, wait_for
from tests.cluster.driver import PipelineRun
from tests.cluster.project import CLAIM, Project
from tests.cluster.runs import SMALL_NODES
from tests.support import samples
from tests.support.command import ROOT, finish
from trainlane.publishing import inference_service
from trainlane.settings.sections.cluster import Cluster
from trainlane.tasks.spec import Served

LIGHT = ROOT / ".venv-client"
PVC = f"pvc://{CLAIM}"


class SingleMachineProject(Project):
    access_mode = "ReadWriteOnce"


class Laptop:
    def __init__(self, project, folder):
        self._project, self._folder = project, folder
        project.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "person"}})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"}
        binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "person"}}
        project.create(binding | {"roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": "person"}]})
        self.variables = os.environ | {"KUBECONFIG": project.kubeconfig(folder / "kubeconfig", "person")}

    def start(self, *arguments):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([LIGHT / "bin/trainlane", *arguments], env=self.variables, cwd=self._folder, **streams)

    def __call__(self, *arguments, code=0):
        done = finish(self.start(*arguments), code)
        return done.stderr if code else done.stdout

    def leftovers(self):
        paths = (self._project.path("Pod"), self._project.path("Job", version="batch/v1"))
        return [item for path in paths for item in self._project.api.items(path, labelSelector="trainlane/access")]


@pytest.fixture
def laptop(project, tmp_path):
    return Laptop(project, tmp_path)


@pytest.mark.parametrize("empty_project", [SingleMachineProject], indirect=True)
def test_photos_go_in_and_a_model_comes_out_of_a_read_write_once_pvc(
    project, operator, laptop, tmp_path, kfp_server, record_property
):
    size = sum(path.lstat().st_blocks * 512 for path in LIGHT.rglob("*"))
    record_property("the light install", f"{size / 1e6:.0f} MB")
    assert size < 300e6 and not list(LIGHT.glob("lib/*/site-packages/torch"))
    assert "light install" in laptop("run", "quickstart", code=2)
    photos = samples.class_folders(tmp_path / "photos", {"cat": 12, "dog": 12}, (32, 32), "jpg")
    assert "copied 24 files" in laptop("cp", "photos", f"{PVC}/photos")
    assert samples.files_of(project.space.root / "photos") == samples.files_of(photos)

    settings = ["data.source=photos", "train.max_steps=4", "train.batch_size=4", "gate.metric=loss", *SMALL_NODES]
    said = PipelineRun(project, image=IMAGE, overrides=" ".join(settings)).start("plan").error(2)
    assert "is ReadWriteOnce" in said and "cluster.nodes=1" in said
    laptop(
        "submit",
        "quickstart",
        *settings,
        "cluster.nodes=1",
        "--name=mine",
        f"--image={IMAGE}",
        "--endpoint",
        kfp_server.url,
    )
    pipeline = PipelineRun(project, image=IMAGE, **kfp_server.only("runs")["runtime_config"]["parameters"])
    pipeline.reach("train")
    following = laptop.start("logs", "mine", "-f", "--workspace", PVC)
    pipeline.run()
    assert "[trainlane progress] training 4/4" in finish(following).stdout
    (node,) = operator.seen_pods
    assert '"operator": "In", "values": ["node1"]' in json.dumps(node["spec"]["affinity"], sort_keys=True)

    assert [run["status"] for run in json.loads(laptop("runs", "--json", "--workspace", PVC))] == ["succeeded"]
    laptop("report", "mine", "--workspace", PVC)
    assert "<title>" in (tmp_path / "mine-report.html").read_text()
    laptop("cp", f"{PVC}/models/quickstart/current", "model")
    assert samples.files_of(tmp_path / "model") == samples.files_of(project.space.models / "quickstart/v0001")
    assert not laptop.leftovers() and not project.private_files()


def test_an_interrupted_copy_leaves_no_pod_and_repeating_it_completes_it(project, laptop, tmp_path):
    content = random.Random(0).randbytes(1 << 20) * 400
    samples.write(tmp_path / "data", {"large": content, "small": b"x"})
    staged, had = project.space.root / ".data.trainlane-copy/folder/large", 0
    for number in (signal.SIGINT, signal.SIGKILL):
        copying = laptop.start("cp", "data", f"{PVC}/data")
        wait_for(lambda: copying.poll() is not None or (staged.exists() and staged.stat().st_size > had))  # noqa: B023
        copying.send_signal(number)
        finish(copying, 1 if number == signal.SIGINT else -9)
        assert number == signal.SIGKILL or not laptop.leftovers()
        wait_for(lambda: not laptop.leftovers(), 60)
        assert had < staged.stat().st_size < len(content) and not (project.space.root / "data").exists()
        had = staged.stat().st_size
    assert "was there already" in laptop("cp", "data", f"{PVC}/data")
    assert samples.files_of(project.space.root) == {"data/large": content, "data/small": b"x"}


def test_what_keeps_the_pod_from_starting_is_named(project, laptop, tmp_path):
    assert "There is no PVC 'other'" in laptop("runs", "--workspace", "pvc://other", code=2)
    laptop.variables["TRAINLANE_IMAGE"] = "localhost/nowhere:1"
    assert "localhost/nowhere:1 cannot be pulled" in laptop("runs", "--workspace", PVC, code=1)
    laptop.variables["KUBECONFIG"] = project.kubeconfig(tmp_path / "of-the-steps")
    assert "`edit` role" in laptop("runs", "--workspace", PVC, code=1) and not laptop.leftovers()


def test_each_kind_of_inference_service_passes_kserves_crd(empty_project):
    control_plane("apply-crd", "inferenceservices")
    wait_for(lambda: empty_project.api.get(empty_project.path("InferenceService", version="serving.kserve.io/v1beta1")))
    everything = {"accelerator": "nvidia", "procs_per_node": 2, "env": {"A": "1"}, "node_selector": {"gpu": "yes"}}
    everything |= {"tolerations": [{"operator": "Exists"}], "pull_secrets": ["pull"], "service_account": "server"}
    for form, settings in (
        (Served("onnx", "onnx"), {}),
        (Served("onnx", "onnx"), {"runtime": "kserve-tritonserver"}),
        (Served("vLLM", "merged"), everything | {"image": "vllm"}),
        (Served("peft", is_adapter=True, arguments=["--max-lora-rank=8"]), everything),
    ):
        cluster, name = Cluster(volume=CLAIM, **settings), inference_service.name_of("2_Pets.")
        service = inference_service.manifest(name, "v0001", form, cluster, "models/m/v0001", "base", 12345)
        assert empty_project.create(service, dryRun="All")["spec"] == service["spec"]
