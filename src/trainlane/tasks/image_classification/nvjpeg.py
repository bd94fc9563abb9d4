"""JPEG decoding on the GPU. Whatever falls to the host instead is warned of."""

import functools
import itertools
from collections.abc import Callable
from importlib import import_module

import numpy as np
import simplejpeg
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from trainlane import console
from trainlane.errors import InputError

_Decoder = Callable[..., list[Tensor]]


class Fallback:
    """Warns at the 1st, 10th, 100th... batch, so that the log shows how usual it is."""

    def __init__(self) -> None:
        self._batches = itertools.count(1)  # loader threads share it

    def warn(self, reason: str) -> None:
        if str(count := next(self._batches)).rstrip("0") == "1":
            console.warn(f"data.decoder=gpu: {reason} ({console.count(count, 'such batch', 'such batches')} so far)")


_refused = Fallback()


@functools.cache
def _decoder() -> _Decoder:
    """torchvision 0.29 deprecated its own in favour of TorchCodec's."""
    import torchvision

    is_deprecated = TorchVersion(torchvision.__version__) >= "0.29"
    try:
        decode_jpeg: _Decoder = import_module("torchcodec.decoders" if is_deprecated else "torchvision.io").decode_jpeg
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise InputError(
            f"data.decoder=gpu needs TorchCodec 0.16 or later, which cannot be loaded: {error}",
            "Install torchcodec for torch's version of CUDA, or set data.decoder=cpu.",
        ) from None
    return decode_jpeg


def _decode(contents: list[Tensor], channels: int, device: torch.device) -> list[Tensor]:
    return _decoder()(contents, mode="GRAY" if channels == 1 else "RGB", device=device)


def _check_it_works(channels: int, device: torch.device) -> None:
    flawless = bytearray(simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8)))
    try:
        _decode([torch.frombuffer(flawless, dtype=torch.uint8)], channels, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"data.decoder=gpu cannot decode any JPEG on {device}: {error}",
            "Install torchvision and torchcodec for torch's version of CUDA, or set data.decoder=cpu.",
        ) from None


def decode(contents: list[Tensor], channels: int, device: torch.device) -> list[Tensor] | None:
    """Each as (channel, height, width). None where nvJPEG refuses the batch, as it does for one file with a blemish."""
    try:
        return _decode(contents, channels, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _check_it_works(channels, device)
        _refused.warn(f"the host decodes a batch that nvJPEG refused: {error!s:.200}")
        return None
