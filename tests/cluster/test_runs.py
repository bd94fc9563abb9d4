"""Whole runs as pods, with no more rights than `trainlane setup` gives."""

import base64
import json
import shutil

import pytest
import yaml

from tests.cluster import s3
from tests.cluster.api import IMAGE, wait_for
from tests.cluster.driver import PipelineRun
from tests.cluster.project import CLAIM, SECRET, PlainProject
from tests.cluster.runs import SMALL_NODES, TINY
from tests.support import samples, tiny_models
from tests.support.command import ROOT, result, trainlane
from trainlane import client
from trainlane.workspace import Workspace


def test_the_committed_pipeline_is_as_accurate_as_a_local_run(project, operator, space, record_property):
    settings = ["data.max_samples=1500", "train.epochs=2", "train.eval_epochs=0", *SMALL_NODES]
    pipeline = PipelineRun(project, image=IMAGE, volume=CLAIM, name="whole", overrides=" ".join(settings)).run()
    run = project.space.run("whole")
    there = result(run)
    assert (there["status"], there["world_size"]) == ("succeeded", 2) and (run.model / "model.safetensors").exists()
    assert not project.private_files()
    assert [(a["launcher"], a["cause"]) for a in there["attempts"]] == [("pytorchjob", "finished")]
    ends = [pod["metadata"]["name"].split("-", 2)[2] for pod in operator.seen_pods]
    assert ends == ["train-1-master-0", "train-1-worker-0"]
    assert all(run.attempt("train-1").log(node).exists() for node in (0, 1)) and operator.is_clear()
    assert "[trainlane progress] training" in pipeline.steps["train"].log()
    assert {pod["status"]["qosClass"] for pod in project.pods("pipeline/runid")} == {"Burstable"}
    (metrics,) = pipeline.outputs("evaluate")["artifacts"]["metrics"]["artifacts"]
    assert metrics["metadata"]["accuracy"] == there["evaluation"]["accuracy"]

    sent = next(iter(operator.seen_jobs.values()))
    shown = yaml.safe_load(client.render("quickstart", [*settings, f"cluster.image={IMAGE}"], name="whole"))
    assert sent["metadata"]["name"] == shown["metadata"]["name"] and _is_part(shown["spec"], sent["spec"])
    assert sent["metadata"]["labels"]["pipeline/runid"] == pipeline.id

    # The image and the nodes' sizes are those of the run.
    code, log = project.workbench("trainlane", "evaluate", "whole", "cluster.launcher=pytorchjob", "--workspace=.")
    assert code == 0, log
    again = result(project.space.evaluations()[0])
    assert [(a["launcher"], a["world_size"]) for a in again["attempts"]] == [("pytorchjob", 2)] and operator.is_clear()
    assert again["evaluation"]["confusion_matrix"] == there["evaluation"]["confusion_matrix"]

    trainlane("run", "quickstart", *settings, "--workspace", space.root, "--name", "whole")
    accuracy, local = there["evaluation"]["accuracy"], result(space.run("whole"))["evaluation"]["accuracy"]
    record_property("accuracy as pods", f"{accuracy:.4f} (locally {local:.4f})")
    assert accuracy > 0.6 and accuracy == pytest.approx(local, abs=0.03)  # the number of threads may differ


def _is_part(part, whole):
    """The server adds defaults."""
    if isinstance(part, dict):
        return all(key in whole and _is_part(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(_is_part, part, whole))
    return part == whole


def test_a_workbench_pod_finds_its_claim_and_runs_trainjobs(project, trainer):
    samples.idx_folder(project.space.root / "digits")
    name = "Zoë's $(HOME) run"
    settings = [*TINY, *SMALL_NODES, "cluster.launcher=trainjob", f"cluster.image={IMAGE}"]
    code, log = project.workbench("trainlane", "run", "quickstart", *settings, "--workspace=team/work", "--name", name)
    assert code == 0, log
    done = result(Workspace(project.space.root / "team/work").run(name))
    assert (done["status"], done["world_size"]) == ("succeeded", 2) and done["evaluation"]["accuracy"] > 0.9
    assert [(a["launcher"], a["cause"]) for a in done["attempts"]] == [("trainjob", "finished")]
    assert [job["spec"]["runtimeRef"]["name"] for job in trainer.seen_jobs.values()] == ["trainlane"]
    assert trainer.is_clear()


@pytest.mark.parametrize("empty_project", [PlainProject], indirect=True)
def test_a_new_pvc_of_roots_serves_steps_of_another_user_and_shadows_no_module(project, operator):
    wait_for(lambda: project.api.get(project.path("Job", f"prepare-{CLAIM}", "batch/v1"))["status"].get("succeeded"))
    samples.idx_folder(project.space.root / "digits")
    (project.space.root / "logging.py").write_text("raise SystemExit(9)")
    settings = [*TINY, *SMALL_NODES, "cluster.nodes=1", "train.max_steps=2"]
    PipelineRun(project, image=IMAGE, name="plain", overrides=" ".join(settings)).reach("train").finish()
    assert (project.space.run("plain").model / "model.safetensors").stat().st_uid == 1000


def test_a_script_in_the_workspace_runs_on_the_nodes_and_is_published(project, operator):
    samples.idx_folder(project.space.root / "digits")
    shutil.copytree(ROOT / "examples", project.space.root / "mine")
    settings = [*TINY, *SMALL_NODES, "train.script='mine/plain_script.py --width 32'", "gate.metric=accuracy"]
    PipelineRun(project, image=IMAGE, name="own", overrides=" ".join(settings)).run()
    done = result(project.space.run("own"))
    assert (done["status"], done["world_size"], done["evaluation"]["samples"]) == ("succeeded", 2, 31)
    assert (project.space.root / done["gate"]["published"] / "model.pt").exists()
    assert len(operator.seen_pods) == 2 and operator.is_clear() and not project.private_files()


def test_the_doctor_examines_the_nodes_that_a_run_would_get(project, operator):
    settings = [*SMALL_NODES, "cluster.launcher=pytorchjob", f"cluster.image={IMAGE}", "cluster.shm=64Mi"]
    code, log = project.workbench("trainlane", "doctor", "quickstart", *settings, "--json")
    diagnosis, _ = json.JSONDecoder().raw_decode(log, log.index('{\n  "version"'))
    flagged = {(f["check"], f["node"]) for f in diagnosis["findings"] if f["level"] != "ok" and "64" in f["message"]}
    assert flagged == {("shm", 0), ("shm", 1)} and code == 0, log
    assert diagnosis["environments"].keys() == {"0", "1"} and len(operator.seen_pods) == 2 and operator.is_clear()


def test_a_compiled_lora_pipeline_reads_s3_through_a_secret_that_shows_nowhere(
    project, operator, tmp_path, record_property
):
    (tiny_models.make(project.space.root / "tiny-llama") / "model.safetensors").chmod(0o644)  # saved for its owner only
    settings = [f"data.source=s3://{s3.BUCKET}/rows", f"data.secret={SECRET}", "data.max_seq_length=48"]
    settings += ["model.name=./tiny-llama", "train.max_steps=8", "train.learning_rate=1e-2", "cluster.nodes=2"]
    settings += ["gate.metric=perplexity", "gate.max=1000", f"gate.copy_to=s3://{s3.BUCKET}/served"]
    file = tmp_path / "pipeline.yaml"
    client.compile("lora", [*settings, "cluster.cpus=1"], image=IMAGE, output=file)
    pipeline = PipelineRun(project, file)
    with s3.serving(tmp_path / "s3") as (store, connection):
        project.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET}, "stringData": connection})
        for name, content in samples.files_of(tiny_models.counting(tmp_path / "rows")).items():
            store.put_object(Bucket=s3.BUCKET, Key=f"rows/{name}", Body=content)
        pipeline.run()
        served = {item["Key"] for item in store.list_objects_v2(Bucket=s3.BUCKET, Prefix="served/")["Contents"]}
    files = ["current.json", "v0001/adapter_model.safetensors", "v0001/README.md", "v0001/provenance.json"]
    assert served >= {f"served/{file}" for file in files}
    (run,) = project.space.runs()
    done = result(run)
    scores = done["evaluation"]
    record_property("LoRA as pods", f"perplexity {scores['perplexity']:.0f}, from {scores['base_perplexity']:.0f}")
    assert (done["status"], done["world_size"], scores["samples"]) == ("succeeded", 2, 7)
    assert scores["perplexity"] < scores["base_perplexity"] and (run.model / "adapter_model.safetensors").exists()
    assert not project.private_files()

    manifests = json.dumps([project.pods(), operator.seen_pods, operator.seen_jobs])
    texts = [file.read_text(), manifests, *(step.log() for step in pipeline.steps.values())]
    outputs = [samples.files_of(step.output.parent) for step in pipeline.steps.values()]
    stored = [content for files in (samples.files_of(project.space.root), *outputs) for content in files.values()]
    everything = b"".join([*(text.encode() for text in texts), *stored])  # the nodes' logs are on the claim
    assert SECRET.encode() in everything
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        value = connection[key].encode()
        assert value not in everything and base64.b64encode(value) not in everything
