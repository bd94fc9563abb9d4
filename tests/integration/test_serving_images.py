"""An image model as ONNX, its InferenceService, and what `verify` makes of servers that are right and wrong."""

import dataclasses
import json
import pkgutil
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from scipy.special import softmax

from tests.support import samples, steps
from tests.support.model_servers import OpenInference
from trainlane import client, host
from trainlane.client import serving
from trainlane.evaluation.endpoints import TOKEN_VARIABLE
from trainlane.tasks.image_classification import exported, onnx_export
from trainlane.workspace import Workspace

SHAPE = [-1, 3, 32, 32]


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """Pets_2 v0001 has no ONNX, v0002 is the same run with it, and the run `other` is another model."""
    space = Workspace.at(tmp_path_factory.mktemp("served"))
    samples.class_folders(space.root / "photos", {"cat": 16, "dog": 16, "émeu": 16}, (32, 32))
    given = ["data.source=photos", "train.batch_size=8", "train.epochs=8", "train.eval_epochs=0", "train.save_epochs=0"]
    gate = ["gate.metric=loss", "gate.name=Pets_2"]
    steps.run(space, "run", *given, *gate)
    assert "now also as onnx" in steps.run(space, "run", *given, *gate, "export.formats=[onnx]").said("note")
    assert "already trained" in steps.run(space, "run", *given, *gate, "export.formats=onnx").said("note")
    steps.run(space, "other", *given, "train.seed=1")
    return space


@pytest.fixture
def onnx(space):
    session = onnxruntime.InferenceSession(space.models / "Pets_2/v0002/onnx/1/model.onnx")
    return lambda images: session.run(["logits"], {"pixel_values": np.ascontiguousarray(images, np.float32)})[0]


@pytest.fixture
def verify(space, monkeypatch):
    monkeypatch.setattr(serving, "ask", lambda name, *given: dataclasses.asdict(pkgutil.resolve_name(name)(*given)))

    def against(function, shape=SHAPE):
        with OpenInference("pets-2", shape, function) as server:
            return client.verify("Pets_2", server.url, workspace=space.root)

    return against


def test_the_onnx_folder_alone_gives_the_evaluated_predictions(space, onnx):
    old, new = (space.models / "Pets_2" / version for version in ("v0001", "v0002"))
    assert (old / "model.safetensors").read_bytes() == (new / "model.safetensors").read_bytes()
    assert b"site-packages" not in (new / "onnx/1/model.onnx").read_bytes()
    labels, steps = (json.loads((new / f"onnx/{name}.json").read_text()) for name in ("labels", "preprocessing"))
    rows = list(map(json.loads, space.run("run").predictions.read_text().splitlines()))
    pixels = np.stack([np.array(Image.open(space.root / "photos" / row["source"])) for row in rows])
    chances = softmax(onnx(((pixels / 255 - steps["mean"]) / steps["std"]).transpose(0, 3, 1, 2)), 1)
    assert [labels[best] for best in chances.argmax(1)] == [row["prediction"] for row in rows]
    assert chances.max(1) == pytest.approx([row["confidence"] for row in rows], abs=1e-5)


def test_an_export_that_answers_otherwise_is_refused(space, tmp_path, monkeypatch):
    folder = shutil.copytree(space.run("other").model, tmp_path / "model")

    class Differs(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) + torch.onnx.is_in_onnx_export()

    config = exported.read(folder)[0]
    monkeypatch.setattr(exported, "read", lambda _: (config, Differs()))
    with pytest.raises(client.TrainlaneError, match="does not answer as torch does: a logit differs by 1"):
        onnx_export.write(folder, torch.rand(3, 3, 32, 32))


def test_a_right_server_passes_also_with_probabilities_or_in_16_bits(space, verify, onnx):
    narrow = exported.read(space.run("run").model)[1].bfloat16().requires_grad_(False)
    functions = (onnx, lambda x: softmax(onnx(x), 1), lambda x: narrow(torch.tensor(x).bfloat16()).float().numpy())
    found = list(map(verify, functions))
    assert [(one.passed, one.cause) for one in found] == [(True, "same"), (True, "same"), (True, "rounding")]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: x[:, ::-1], "RGB and BGR"),
        (lambda x: x / 255, "divides them by 255"),
        (lambda x: x.transpose(0, 1, 3, 2), "height and width"),
        (lambda x: x[..., 8:24, 8:24].repeat(2, 2).repeat(2, 3), "crops, resizes"),
    ],
)
def test_other_preprocessing_is_named(verify, onnx, change, said):
    found = verify(lambda images: onnx(change(images)))
    assert (found.passed, found.cause) == (False, "preprocessing") and said in found.message, found


def test_another_model_is_named(space, verify, onnx):
    other = exported.read(space.run("other").model)[1].requires_grad_(False)
    for wrong in (lambda x: other(torch.tensor(x)).numpy(), lambda x: onnx(x)[:, :2], lambda x: onnx(x)[:, ::-1]):
        assert dataclasses.astuple(verify(wrong))[:2] == (False, "model")
    assert "shape [-1, 3, 64, 64]" in verify(onnx, [-1, 3, 64, 64]).message


def test_faults_of_the_server_are_named(space, verify, onnx, monkeypatch, web):
    with OpenInference("other", SHAPE, onnx) as server:
        server.token = "s3cret-token"
        with pytest.raises(client.InputError, match=f"401. Set {TOKEN_VARIABLE}"):
            client.verify("Pets_2", server.url, workspace=space.root)
        monkeypatch.setenv(TOKEN_VARIABLE, "s3cret-token\n")
        with pytest.raises(client.InputError, match=r"has no /v2/models/pets-2.*--name"):
            client.verify("Pets_2", server.url, workspace=space.root)
        assert client.verify("runs/run", f"{server.url}/v2/models/other/", workspace=space.root).passed
    web.put("/v2/models", b"<html>")
    urls = {web.url: "does not answer as", f"http://127.0.0.1:{host.free_port()}": "Connection refused", "pets": "URL"}
    for url, said in urls.items():
        with pytest.raises(client.TrainlaneError, match=said):
            client.verify("Pets_2", url, workspace=space.root)


def test_the_service_names_a_fixed_version(space, capsys):
    service = yaml.safe_load(client.deploy("Pets_2", workspace=space.root))
    model = service["spec"]["predictor"]["model"]
    assert (service["metadata"]["name"], model["storageUri"]) == ("pets-2", "pvc://trainlane/models/Pets_2/v0002/onnx")
    assert "trainlane cp" in capsys.readouterr().err and "nvidia.com/gpu" not in model["resources"]["limits"]
    given = {"cluster.runtime": "kserve-tritonserver", "cluster.volume": "work", "cluster.volume_path": "team"}
    model = yaml.safe_load(client.deploy("Pets_2/v0002", given, workspace=space.root))["spec"]["predictor"]["model"]
    (mount,) = model["volumeMounts"]
    assert (mount["mountPath"], mount["subPath"]) == ("/mnt/models/pets-2", "team/models/Pets_2/v0002/onnx")


@pytest.mark.parametrize(
    ("name", "overrides", "said"),
    [
        ("Pets_2/v0001", [], r"export.formats=\[onnx\]"),
        ("other", [], "not a published version"),
        ("Pets_2", ["cluster.nodes=2"], "does not apply to `trainlane deploy`"),
        ("Pets_2", ["cluster.env.HF_TOKEN=abcdefgh1234"], "looks like a credential"),
    ],
)
def test_what_cannot_be_deployed_is_refused(space, name, overrides, said):
    with pytest.raises(client.InputError, match=said):
        client.deploy(name, overrides, workspace=space.root)
