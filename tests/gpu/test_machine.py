"""What the other checks take for granted. The results name the versions that they ran under."""

import importlib.metadata
import platform

import torch

from benchmarks.kit import DEVICE, ON_GPU
from trainlane import host


def test_torch_computes_on_the_device(record_property):
    names = ("torch", "torchvision", "transformers", "peft", "bitsandbytes", "kfp", "pydantic")
    record_property("versions", {name: importlib.metadata.version(name) for name in names})
    record_property("host", f"Python {platform.python_version()}, {host.cpu_count()} cores")
    if ON_GPU:
        assert torch.cuda.is_available(), "torch sees no GPU. DEVICE=cpu runs the checks at toy size."
        record_property("gpu", torch.cuda.get_device_name())
        record_property("libraries", {"cuda": torch.version.cuda, "nccl": str(torch.cuda.nccl.version())})
        assert torch.cuda.is_bf16_supported(including_emulation=False), "The checks need bf16."
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE)
    assert (ones @ ones).eq(64).all()
