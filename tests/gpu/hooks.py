"""Each is called in a rank before it starts."""

import functools
import os

from benchmarks.kit import ON_GPU


def deterministic(*_):
    """Without this, two undisturbed runs on a GPU differ too."""
    import torch
    import torch.utils.deterministic

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def showing_graphs(*_):
    import torch

    torch._logging.set_logs(graph_code=True)
    if not ON_GPU:  # the same graphs are traced, but a minute of C++ compilation is left out
        torch.compile = functools.partial(torch.compile, backend="aot_eager")


def showing_nvjpeg(*_):
    from trainlane.tasks.image_classification import on_device

    decode = on_device.decode_crops

    def showing(samples, *arguments):
        done = decode(samples, *arguments)
        os.write(1, f"nvJPEG left {len(samples) - len(done)} to the host\n".encode())
        return done

    on_device.decode_crops = showing
