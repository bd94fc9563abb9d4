"""Whole runs as pods, with no more rights than `trainlane setup` gives."""

import base64
import json

import pytest
import yaml

from tests import samples
from tests.cluster import s3
from tests.cluster.api import IMAGE, wait_for
from tests.cluster.driver import PipelineRun
from tests.cluster.project import CLAIM, SECRET
from tests.cluster.runs import SMALL_NODES
from tests.command import result, trainlane


def test_the_committed_pipeline_is_as_accurate_as_a_local_run(project, operator, space, record_property):
    settings = ["data.max_samples=1500", "train.epochs=2", "train.eval_epochs=0", *SMALL_NODES]
    pipeline = PipelineRun(project, image=IMAGE, volume=CLAIM, name="whole", overrides=" ".join(settings)).run()
    run = project.space.run("whole")
    there = result(run)
    assert (there["status"], there["world_size"]) == ("succeeded", 2) and (run.model / "model.safetensors").exists()
    assert [(a["launcher"], a["cause"]) for a in there["attempts"]] == [("pytorchjob", "finished")] * 2
    ends = [pod["metadata"]["name"].split("-", 2)[2] for pod in operator.seen_pods]
    assert ends == [f"{stage}-1-{node}-0" for stage in ("train", "evaluate") for node in ("master", "worker")]
    assert all(run.attempt("train-1").log(node).exists() for node in (0, 1)) and operator.is_clear()
    assert "[trainlane progress] training" in pipeline.steps["train"].log()
    (metrics,) = pipeline.outputs("evaluate")["artifacts"]["metrics"]["artifacts"]
    assert metrics["metadata"]["accuracy"] == there["evaluation"]["accuracy"]

    sent = next(iter(operator.seen_jobs.values()))
    shown = yaml.safe_load(
        trainlane("render", "quickstart", *settings, f"cluster.image={IMAGE}", "--name=whole").stdout
    )
    assert sent["metadata"]["name"] == shown["metadata"]["name"] and _is_part(shown["spec"], sent["spec"])
    assert sent["metadata"]["labels"]["pipeline/runid"] == pipeline.id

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


def test_a_workbench_runs_its_nodes_on_the_cluster(project, operator, digits, tmp_path):
    name, workspace = "Zoë's $(HOME) run", project.space.root / "team/work"
    cluster = {"launcher": "pytorchjob", "image": IMAGE, "volume": CLAIM, "volume_path": "team/work", "nodes": 1}
    settings = [f"data.source={digits}", "data.classes=[a,b,c,d]", "model.name=mnist-cnn", "train.batch_size=4"]
    settings += [*SMALL_NODES, *(f"cluster.{key}={value}" for key, value in cluster.items())]
    variables = {"KUBECONFIG": project.kubeconfig(tmp_path / "config")}
    print(trainlane("run", "quickstart", *settings, "--workspace", workspace, "--name", name, env=variables).stdout)
    done = json.loads((workspace / "runs" / name / "result.json").read_text())
    assert done["status"] == "succeeded" and done["evaluation"]["accuracy"] > 0.9
    assert len(operator.seen_jobs) == len(operator.seen_pods) == 2 and operator.is_clear()


def test_a_compiled_pipeline_reads_s3_through_a_secret_and_notices_changes(project, operator, tmp_path):
    settings = [f"data.source=s3://{s3.BUCKET}/digits", f"data.secret={SECRET}", "data.classes=[a,b,c,d]", *SMALL_NODES]
    file = tmp_path / "pipeline.yaml"
    trainlane("compile", "quickstart", *settings, "--image", IMAGE, "--output", file)

    def upload(seed):
        for name, content in samples.files_of(samples.idx_folder(tmp_path / "digits", seed=seed)).items():
            store.put_object(Bucket=s3.BUCKET, Key=f"digits/{name}", Body=content)

    def prepare():
        pipeline = PipelineRun(project, file).run(before="train")
        return pipeline, pipeline.outputs("shard")["artifacts"]["dataset"]["artifacts"][0]["metadata"]

    with s3.serving(tmp_path / "s3") as (store, connection):
        project.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET}, "stringData": connection})
        upload(seed=0)
        (_, first), (_, again) = prepare(), prepare()
        assert len([*project.space.downloads.glob("[!.]*/")]) == 1
        upload(seed=1)
        pipeline, changed = prepare()
    assert not first["reused"] and again == first | {"reused": True}
    assert not changed["reused"] and changed["digest"] != first["digest"] and len(project.space.runs()) == 3

    pipeline.start("train")  # for its manifests
    wait_for(lambda: len(operator.seen_pods) == 2)
    pods = project.pods()
    logs = [project.log(pod["metadata"]["name"]) for pod in pods if pod["status"]["phase"] != "Pending"]
    texts = [file.read_text(), json.dumps([pods, operator.seen_jobs]), *logs]
    everything = b"".join([*(text.encode() for text in texts), *samples.files_of(project.space.root).values()])
    assert SECRET.encode() in everything
    for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        value = connection[key].encode()
        assert value not in everything and base64.b64encode(value) not in everything
