"""Which of the GPU libraries' kernels our loop lets torch choose from."""

import os

import torch

from trainlane.settings import Settings
from trainlane.settings.fields import TEXT


def choose(settings: Settings, device: torch.device) -> None:
    if torch.version.hip:
        _for_rocm(settings, device, int(torch.version.hip.partition(".")[0]))
        return
    # Timing may pick other kernels in each process, even among the deterministic ones.
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    if settings.kind == TEXT:  # cuDNN's attention builds a plan for each new length, which takes up to a second
        torch.backends.cuda.enable_cudnn_sdp(False)


def _for_rocm(settings: Settings, device: torch.device, release: int) -> None:
    """`cudnn.benchmark` stays off: MIOpen would search exhaustively, for minutes, at each new shape."""
    is_instinct = torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx9")  # Radeons lose by NHWC
    if settings.train.channels_last and is_instinct and release >= 7:  # or torch copies each input back to NCHW
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM", "1")
