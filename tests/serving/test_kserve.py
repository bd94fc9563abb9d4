"""The ONNX export on KServe's real model server."""

import json

from tests.serving import servers
from tests.support import samples, steps
from tests.support.command import trainlane
from trainlane import client


def test_verify_passes_the_model_and_names_the_cause_otherwise(space, tmp_path):
    photos = samples.class_folders(tmp_path / "photos", {"cat": 12, "dog": 12, "eel": 12}, (32, 32))
    given = [f"data.source={photos}", "train.batch_size=8", "train.epochs=3", "export.formats=onnx"]
    given += ["gate.metric=loss", "gate.no_worse=false", "gate.name=Pets", "train.eval_epochs=0"]
    for seed in (1, 2):
        steps.run(space, f"run-{seed}", *given, f"train.seed={seed}")
    old, new = (space.models / f"Pets/{version}/onnx/1/model.onnx" for version in ("v0001", "v0002"))
    models = {"pets": (new, "none"), "old": (old, "none"), "bgr": (new, "bgr"), "mirror": (new, "mirror")}
    with servers.kserve(tmp_path, models) as server:
        said = json.loads(trainlane("verify", "Pets", "--url", server.url, "--workspace", space.root, "--json").stdout)
        assert (said["passed"], said["cause"], said["agreement"]) == (True, "same", 1)
        wrong = trainlane(
            "verify", "Pets", "--url", f"{server.url}/v2/models/old/infer", "--workspace", space.root, code=1
        )
        assert "The server has Pets v0001" in wrong.stderr
        bgr, mirror = (client.verify("Pets", server.url, name=name, workspace=space.root) for name in ("bgr", "mirror"))
        other = client.verify("run-1", server.url, name="pets", workspace=space.root)
    assert (bgr.cause, mirror.cause, other.cause) == ("preprocessing", "preprocessing", "model")
    assert "BGR" in bgr.message and not (bgr.passed or mirror.passed or other.passed)
