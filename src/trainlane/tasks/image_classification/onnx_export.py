"""An exported image model as ONNX, in the layout that OpenVINO Model Server and Triton read."""

import contextlib
import io
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlane import console
from trainlane.errors import InputError, TrainlaneError, explain
from trainlane.tasks.image_classification import exported
from trainlane.tasks.image_classification.libraries import logits
from trainlane.tasks.image_classification.serving import INPUT, ONNX, OUTPUT

_OPSET = 18  # the lowest that torch writes without converting
_TOLERANCE = 1e-3  # of the largest logit
_FIX = "Remove export.formats and repeat the run, which goes on from its last checkpoint."


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits(self.model(images))


def _convert(model: nn.Module, example: Tensor) -> Any:
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            return torch.onnx.export(
                model,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise explain(error) or TrainlaneError(f"torch cannot write this model as ONNX: {reason:.300}", _FIX) from None


def write(folder: Path, images: Tensor) -> None:
    """Add ONNX to the model in this folder. `images` are its inputs, on which it must answer as torch does."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("export.formats needs the onnx extra on the nodes: pip install 'trainlane[onnx]'") from None

    config, loaded = exported.read(folder)
    model, path = _Logits(loaded.float()).eval(), folder / ONNX
    images = images.clone(memory_format=torch.contiguous_format)
    program = _convert(model, torch.cat([images[:1]] * 2))  # a batch of one would be taken for a constant
    steps = config.preprocessing.model_dump(mode="json") | {
        "max_side": config.max_side,
        "pixel_range": config.pixel_range,
    }
    described = {"labels": json.dumps(config.classes), "preprocessing": json.dumps(steps)}
    program.model.metadata_props.update(described)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    path.parent.mkdir(parents=True)
    program.save(path)
    for name, text in described.items():
        (path.parent.parent / f"{name}.json").write_text(text + "\n")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # it would count the machine's cores, and not the pod's
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(images)
    differences = [
        (torch.from_numpy(session.run(None, {INPUT: images[:count].numpy()})[0]) - expected[:count]).abs().max()
        for count in (1, len(images))
    ]
    if not (worst := torch.stack(differences).max().item()) <= _TOLERANCE * max(expected.abs().max().item(), 1):
        raise TrainlaneError(f"The ONNX model does not answer as torch does: a logit differs by {worst:.2g}.", _FIX)
    console.note(f"wrote {ONNX}; on {console.count(len(images), 'image')} its logits are torch's within {worst:.1g}")
