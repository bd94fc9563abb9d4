"""How a model server takes an image model. None of it needs torch."""

from pathlib import Path

from trainlane.tasks.spec import Served

ONNX = "onnx/1/model.onnx"
INPUT, OUTPUT = "pixel_values", "logits"


def served(folder: Path) -> Served:
    if (folder / ONNX).exists():
        return Served("onnx", "onnx")
    return Served("pytorch", obstacle="it has no ONNX export. Repeat its run with export.formats=[onnx]")
