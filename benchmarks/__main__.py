"""`python -m benchmarks [ROW...]` measures the rows, and writes them to benchmarks/results.json."""

import compileall
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import trainlane
from benchmarks.kit import DETAILS

# Imported only when asked for, so that a row does not need the others' peers.
ROWS = {
    "shard-small": "small_images.shard_small",
    "shard-jpeg": "photos.shard_jpeg",
    "load-small": "small_images.load_small",
    "load-jpeg": "photos.load_jpeg",
    "feed-jpeg": "photos.feed_jpeg",
    "feed-phone": "photos.feed_phone",
    "train-cnn": "cnn.train_cnn",
    "train-limit": "cnn.train_limit",
    "lora-default": "lora.lora_default",
    "lora-tuned": "lora.lora_tuned",
    "dpo": "preferences.dpo",
    "dpo-accuracy": "preferences.dpo_accuracy",
    "generate": "generating.generate",
    "overhead": "overhead.overhead",
    "prepare-lora": "overhead.prepare_lora",
    "estimate": "estimating.estimate",
    "save-stall": "saving.save_stall",
    "scale-shard": "scale.scale_shard",
    "scale-load": "scale.scale_load",
    "scale-reads": "scale.scale_reads",
    "scale-order": "scale.scale_order",
    "scale-cores": "scale.scale_cores",
    "scale-report": "growth.report_scale",
    "scale-conversation": "growth.conversation_length",
    "oversized": "growth.oversized_inputs",
    "busy-machine": "busy.busy_machine",
    "tricks": "tricks.tricks",
}
GPU_ROWS = {"gpu-resnet50": "gpu_images.resnet50", "gpu-lora": "gpu_lora.gpu_lora", "gpu-nvjpeg": "gpu_images.nvjpeg"}


def main(names: list[str]) -> None:
    known = ROWS | GPU_ROWS
    if unknown := set(names) - set(known):
        sys.exit(f"There is no row {', '.join(unknown)}. Choose from {', '.join(known)}.")
    for folder in ("", "components", "pipelines"):  # as pip does for an installed package, and has for the peers
        compileall.compile_dir(Path(trainlane.__file__).parent / folder, quiet=1)
    results, target = [], Path(os.environ.get(DETAILS) or Path(__file__).with_name("results.json"))
    for name in names or ROWS:
        module, function = known[name].split(".")
        with tempfile.TemporaryDirectory() as scratch:
            results.append(getattr(importlib.import_module(f"benchmarks.{module}"), function)(Path(scratch)))
        target.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
