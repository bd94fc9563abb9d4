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
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch._logging.set_logs(graph_code=True)
    register_optimizer_step_post_hook(lambda *_: os.write(1, b"<step>\n"))
    if not ON_GPU:  # the same graphs are traced, but a minute of C++ compilation is left out
        torch.compile = functools.partial(torch.compile, backend="aot_eager")


def with_little_memory(*_):
    """Room for a ResNet-18 and a part of 128 photos. A CPU has no such limit, so there the error is made."""
    import torch

    from trainlane.tasks.image_classification.task import ImageClassification

    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(900e6 / torch.cuda.get_device_properties(0).total_memory)
        return
    loss = ImageClassification.loss

    def limited(self, model, batch):
        if len(batch["labels"]) > 64:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(self, model, batch)

    ImageClassification.loss = limited


def showing_nvjpeg(*_):
    from trainlane.tasks.image_classification import on_device

    decode = on_device.decode_crops

    def showing(samples, *arguments):
        done = decode(samples, *arguments)
        os.write(1, f"nvJPEG left {len(samples) - len(done)} to the host\n".encode())
        return done

    on_device.decode_crops = showing


def showing_peaks(*_):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def show(*_):
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()  # 0 without a GPU
        os.write(1, "peak: {} allocated, {} reserved\n".format(*peaks).encode())

    register_optimizer_step_post_hook(show)
