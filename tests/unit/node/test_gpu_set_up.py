"""What a GPU node checks and chooses, with the GPU's answers given."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from trainlane.node import caches, libraries, toolchain
from trainlane.node.gpus import Gpu
from trainlane.settings import load
from trainlane.tasks import compilers
from trainlane.training import compiling, kernels, rank, world
from trainlane.workspace import ownership
from trainlane.workspace.layout import SHARED_HOST


def test_torchs_cuda_is_read_without_torch():
    assert libraries.torch_cuda() == (torch.version.cuda or "")


@pytest.mark.parametrize(
    ("built", "driver", "library", "level"),
    [
        ("13.0", "570.124.06", 12, "error"),
        ("13.0", "570.124.06", None, "error"),
        ("13.0", "535.183.01", 13, "ok"),  # forward compatibility
        ("13.0", "580.65.06", None, "ok"),
        ("12.8", "535.183.01", 12, "ok"),  # minor version compatibility
        ("12.8", "470.82.01", None, "error"),
    ],
)
def test_a_driver_must_run_the_major_release_of_torchs_cuda(monkeypatch, built, driver, library, level):
    monkeypatch.setattr(libraries, "torch_cuda", lambda: built)
    monkeypatch.setattr(libraries, "driver_cuda", lambda _: library)
    (found,) = toolchain.driver(Gpu("nvidia", "H100", driver, {}), {}, "error")
    assert found.level == level and driver in found.message
    assert level == "ok" or {"13.0": "580 or later", "12.8": "525 or later"}[built] in found.message


def test_a_missing_compiler_is_named_where_it_is_needed(tmp_path, monkeypatch):
    def check(*overrides, has_gpus=False, **variables):
        settings, environment = load("quickstart", overrides), {"PATH": str(tmp_path), **variables}
        return " ".join(f"{f.level}: {f}" for f in toolchain.compiler(settings, environment, has_gpus=has_gpus))

    monkeypatch.setattr(compilers.sysconfig, "get_path", lambda *_: tmp_path)
    assert check() == check("train.compile=auto") == check("train.compile=true", "train.script=a.py") == ""
    assert check("train.compile=true").startswith("error: train.compile needs a compiler (g++) and Python's headers")
    (tmp_path / "Python.h").touch()
    (tmp_path / "gcc").touch(0o755)
    assert check("train.compile=true", has_gpus=True).startswith("ok")
    assert "the compiler icx that CC names" in check("train.compile=true", has_gpus=True, CC="icx")


@pytest.mark.parametrize(("device", "lacks", "wanted"), [("cpu", [], 0), ("cuda", ["gcc"], 0), ("cuda", [], 1)])
def test_auto_compiles_only_on_a_gpu_with_a_compiler(monkeypatch, device, lacks, wanted):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr(compilers, "lacking", lambda *_, **__: lacks)
    assert [compiling.is_wanted(asked, torch.device(device)) for asked in (False, "auto", True)] == [0, wanted, 1]


def test_compiled_kernels_outlast_an_attempt_and_belong_to_the_run(space):
    run, settings = space.run("run"), load("quickstart", [])
    assert caches.kept_for(run, 0, settings, has_gpus=False) is None
    kept, names = caches.kept_for(run, 0, settings, has_gpus=True), ["TORCHINDUCTOR_CACHE_DIR", "MIOPEN_USER_DB_PATH"]
    with caches.provided({}, is_amd=True, kept=kept) as first:
        assert not Path(first["MIOPEN_USER_DB_PATH"]).is_relative_to(space.root)
        for name in names:
            Path(first[name]).mkdir(exist_ok=True)
            Path(first[name], "kernel").write_text(name)
    with caches.provided({"TRITON_CACHE_DIR": str(kept / "mine")}, is_amd=True, kept=kept) as second:
        assert [Path(second[name], "kernel").read_text() for name in names] == names
        assert "TRITON_CACHE_DIR" in first and "TRITON_CACHE_DIR" not in second
    assert kept != caches.kept_for(run, 1, settings, has_gpus=True) and not ownership.foreign_files(space, run.path)


@pytest.mark.parametrize(("hip", "chip", "is_nhwc"), [(None, "", 0), ("7.2.1", "gfx90a", 1), ("7.2.1", "gfx1100", 0)])
def test_only_cudnn_searches_for_kernels_and_only_an_instinct_is_told_of_channels_last(monkeypatch, hip, chip, is_nhwc):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=chip))
    with mock.patch.object(torch, "backends") as backends, mock.patch.dict(os.environ):
        kernels.choose(load("quickstart", []), torch.device("cuda"))
        assert (backends.cudnn.benchmark is True) == (not hip)
        assert ("PYTORCH_MIOPEN_SUGGEST_NHWC" in os.environ) == is_nhwc
        backends.cuda.enable_cudnn_sdp.assert_not_called()
        kernels.choose(load("lora", []), torch.device("cuda"))
        assert backends.cuda.enable_cudnn_sdp.call_args_list == ([] if hip else [mock.call(False)])


@pytest.mark.parametrize(("offloads", "threads"), [(False, 1), (True, 12)])
def test_an_optimizer_on_the_host_gets_the_ranks_cores(monkeypatch, offloads, threads):
    settings = load("lora", ["train.parallelism=fsdp", f"train.cpu_offload={offloads}", "train.precision=bf16"])
    monkeypatch.setattr(world, "_device", lambda *_: torch.device("cuda"))
    with (
        mock.patch.dict(os.environ, {"RANK": "0", "WORLD_SIZE": "1", SHARED_HOST: "1"}),
        mock.patch.multiple(world, dist=mock.Mock(), kernels=mock.Mock(), bind=lambda *_: 12),
        mock.patch.object(world, "torch") as faked,
    ):
        world.World.join(settings, None, None)
    faked.set_num_threads.assert_called_once_with(threads)


@pytest.mark.parametrize(
    ("device", "dtype", "precision"),
    [("cuda", torch.float32, "high"), ("cuda", torch.bfloat16, "highest"), ("cpu", torch.float32, "highest")],
)
def test_tf32_is_only_for_fp32_on_a_gpu(device, dtype, precision):
    """Under bf16, what is left in fp32 needs its bits: TF32 cannot tell rotary position 2,049 from 2,048."""
    place = world.World(0, 1, torch.device(device), dtype, 0)
    try:
        with mock.patch.object(rank, "Stages", side_effect=InterruptedError), pytest.raises(InterruptedError):
            rank._work(None, None, place, SimpleNamespace(stage="train"))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
