"""The commands that stand in for earlier scripts."""

import csv
import json
import os
import pickle
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import samples, tiny_models
from tests.support.command import finish, result
from trainlane.compat import convert, flags, job, nodes, translate
from trainlane.errors import InputError
from trainlane.host import free_port
from trainlane.workspace import Workspace
from trainlane.workspace.records import Failure, Outcome


def python(*arguments, env=None):
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME") if name in os.environ}
    variables = inherited | {"GLOO_SOCKET_IFNAME": "lo"} | {name: str(value) for name, value in (env or {}).items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], env=variables, text=True, **pipes)


def finish_all(running, code=0):
    try:
        return [finish(process, code) for process in running]
    finally:
        for process in running:
            process.terminate()


def cifar_batches(folder, names=(b"cat", b"dog")):
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (7, 3072), np.uint8)
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        rows = pixels[number : number + 1 + (number == 5)]
        labels = [(number + row) % 2 for row in range(len(rows))]
        (folder / name).write_bytes(pickle.dumps({b"data": rows, b"labels": labels}, 2))
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": list(names)}, 2))
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def test_the_converter_then_three_torchrun_commands(tmp_path):
    pixels, data, out = cifar_batches(tmp_path / "cifar-10-batches-py"), tmp_path / "data", tmp_path / "out"
    finish(python("trainlane.compat.convert", "--root_dir", tmp_path / "cifar-10-batches-py", "--output_dir", data))
    assert len(list(data.glob("train/*/*.png"))) == 5 and len(list(data.glob("test/*/*.png"))) == 2
    assert (np.asarray(Image.open(data / "train/dog/00003.png")) == pixels[3]).all()

    command = (
        f"torch.distributed.run --nproc_per_node=1 --nnodes=3 --node_rank=N --master_addr=127.0.0.1 "
        f"--master_port={free_port()} -m trainlane.compat.resnet --backend=gloo --batch_size=128 --data_path={data} "
        f"--num_train_epochs=1 --learning_rate=0.001 --num_workers=5 --print_interval=5 --output_dir {out}"
    )
    first, *others = finish_all([python(*command.replace("=N", f"={node}").split()) for node in range(3)])
    (row,) = csv.DictReader(first.stdout.splitlines())
    assert (row["epoch"], row["batch"], row["samples"], row["percent_done"]) == ("0", "1", "5", "100.0")
    assert float(row["learning_rate"]) == 0.001 and not any(other.stdout for other in others)
    assert torch.load(out / "model_epoch_0.pth")["fc.weight"].shape == (2, 2048)
    (run,) = Workspace.at(out / "workspace").runs()
    assert [result(run)[key] for key in ("status", "world_size", "global_batch_size")] == ["succeeded", 3, 384]


def test_the_converter_replaces_only_its_own_output(tmp_path):
    cifar_batches(tmp_path / "cifar-10-batches-py")
    for _ in range(2):
        convert.convert(tmp_path, tmp_path / "out")
    (tmp_path / "out/test/cat/mine.png").touch()
    with pytest.raises(InputError, match=r"mine\.png"):
        convert.convert(tmp_path, tmp_path / "out")
    cifar_batches(tmp_path / "odd", (b"../cat", b"dog"))
    with pytest.raises(InputError, match="cannot be a folder's name"):
        convert.convert(tmp_path / "odd", tmp_path / "other")


def test_the_entry_point_trains_on_images(tmp_path):
    samples.class_folders(tmp_path / "train", {"cat": 2, "dog": 2})
    variables = {
        "BACKEND": "gloo",
        "BATCH_SIZE": 2,
        "NUM_TRAIN_EPOCHS": 1,
        "LEARNING_RATE": 0.002,
        "NUM_WORKERS": 1,
        "PRINT_INTERVAL": 1,
        "NNODES": 1,
        "NPROC_PER_NODE": 1,
        "MASTER_PORT": free_port(),
        "NETWORK_INTERFACE": "lo",
        "DATA_PATH": tmp_path,
        "SHARED_PATH": tmp_path,
        "OUTPUT_DIR": tmp_path / "out",
    }
    output = finish(python("trainlane.compat.entrypoint", env=variables)).stdout
    assert re.search(r"(?m)^0,1,2,100.0,[\d.]+,[\d.]+,0.002,", output) and "hardware of" in output
    assert (tmp_path / "out/model_epoch_0.pth").exists()


FINE_TUNING = {
    "NNODES": "1",
    "NPROC_PER_NODE": "1",
    "BACKEND": "gloo",
    "NUM_TRAIN_EPOCHS": "2",
    "LEARNING_RATE": "2e-5",
    "LR_SCHEDULER_TYPE": "linear",
    "MAX_SEQ_LENGTH": "64",
    "PER_DEVICE_TRAIN_BATCH_SIZE": "4",
    "SAVE_STEPS": "2",
    "SEED": "7",
    "FSDP": "hybrid_shard auto_wrap",
    "TORCH_DTYPE": "bfloat16",
    "PEFT_METHOD": "lora",
    "PEFT_METHOD_ENABLED": "true",
    "TARGET_MODULES": "q_proj v_proj k_proj o_proj",
    "LORA_R": "4",
    "LORA_ALPHA": "12",
    "LORA_DROPOUT": "0.05",
    "QUANTIZATION_ENABLED": "false",
    "LOGGING_STRATEGY": "steps",
    "LOGGING_STEPS": "1",
    "NUM_WORKERS": "1",
    "ENABLE_RDMA": "false",
    "MODEL_NAME_OR_PATH": "model",
    "TRAINING_DATA_PATH": "rows.jsonl",
}


def test_the_entry_point_fine_tunes_with_lora_from_a_cached_model(tmp_path):
    cached = tmp_path / "hf/hub/models--made--up"
    tiny_models.make(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    rows = tiny_models.write_rows(tmp_path / "rows.jsonl", [{"text": f"The lazy dog {n}. " * 3} for n in range(30)])
    (tmp_path / "fsdp.json").write_text('{"fsdp_offload_params": "False", "fsdp_use_orig_params": "True"}')
    places = {"HF_HOME": tmp_path / "hf", "OUTPUT_DIR": tmp_path / "out", "SHARED_PATH": tmp_path, "HF_HUB_OFFLINE": 1}
    files = {"MODEL_NAME_OR_PATH": "made/up", "TRAINING_DATA_PATH": rows, "FSDP_CONFIG": tmp_path / "fsdp.json"}
    variables = FINE_TUNING | places | files | {"MASTER_PORT": free_port(), "NCCL_IB_GID_INDEX": 3}
    output = finish(python("trainlane.compat.entrypoint", env=variables)).stdout
    assert "bfloat16" in output and "sharded (hybrid)" in output
    adapter = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], adapter["lora_dropout"]) == (4, 12, 0.05)
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    (run,) = Workspace.at(tmp_path / "workspace").runs()
    assert [row["step"] for row in run.metric_rows()] == list(range(1, result(run)["steps"] + 1))


def test_two_nodes_find_each_other_and_a_training_script_gets_lower_case_flags(tmp_path):
    script = tmp_path / "sft_trainer.py"
    script.write_text("import os, sys; print('got', os.environ['RANK'], *sys.argv[1:])")
    places = {"TRAINING_SCRIPT": script, "OUTPUT_DIR": tmp_path, "MASTER_PORT": free_port()}
    variables = FINE_TUNING | places | {"NNODES": 2, "NETWORK_INTERFACE": "lo"}
    ended = finish_all([python("trainlane.compat.entrypoint", env=variables) for _ in range(2)])
    lines = sorted(line for node in ended for line in node.stdout.splitlines() if line.startswith("got "))
    assert [line.split()[1] for line in lines] == ["0", "1"] and not re.search("--nnodes|_enabled ", lines[0])
    expected = ("learning_rate 2e-5", "target_modules q_proj v_proj k_proj o_proj", f"output_dir {tmp_path}", "seed 7")
    assert all(f"--{text}" in lines[1] for text in expected)
    assert len(list(tmp_path.glob("*-hwstat.csv"))) == len(list(tmp_path.glob("*-metrics.log"))) == 2


def test_a_job_that_failed_or_was_stopped_never_exits_with_0(space, capsys):
    attempt = space.run("x").attempt("train-1")
    attempt.path.mkdir(parents=True)
    Failure(cause="error", message="no luck", node=1, rank=3).save(attempt.rank_failure(3))
    assert job.exit_code(attempt, 1) == 1 and "Rank 3 on node 1 failed: no luck" in capsys.readouterr().err
    Outcome(finished=False).save(attempt.outcome)
    assert job.exit_code(attempt, 0) == 75


def changed(translation, base):
    one, other = ({e.key: e.value for e in made.settings().entries()} for made in (translation, base))
    return {key: value for key, value in one.items() if value != other[key]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--backend gloo", {"cluster.accelerator": "cpu"}),
        ("--batch_size=8 --num_train_epochs 3", {"train.batch_size": 8, "train.epochs": 3}),
        ("--learning_rate 2e-5 --weight_decay 0.1", {"train.learning_rate": 2e-5, "train.weight_decay": 0.1}),
        ("--gradient_accumulation_steps 4", {"train.accumulation_steps": 4, "train.log_steps": 3}),
        ("--use_syn", {"data.source": "synthetic"}),
        ("--save_strategy no", {"train.save_epochs": 0}),
        ("--save_strategy steps", {"train.save_epochs": 0, "train.save_steps": 500}),
        ("--evaluation_strategy epoch", {"train.eval_epochs": 1, "data.eval_fraction": 0.1}),
        ("--lr_scheduler_type linear --num_workers 0", {"train.schedule": "linear", "train.workers": 0}),
        ("--pretrained_weights w.pth --max_samples 9", {"model.weights": "w.pth", "data.max_samples": 9}),
        ("--print_interval 5", {"train.log_steps": 5}),
        (
            "--backend nccl --batch_size 64 --num_train_epochs 1 --learning_rate 0.001 --weight_decay 0.0 "
            "--gradient_accumulation_steps 1 --use_syn=False --save_strategy epoch --evaluation_strategy no "
            "--lr_scheduler_type cosine --num_workers 2 --max_samples -1 --print_interval 10",
            {},
        ),
    ],
)
def test_each_flag_changes_its_setting(arguments, expected):
    base, given = (translate.images(flags.parse(["--data_path=x", *words])) for words in ([], arguments.split()))
    assert changed(given, base) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FSDP": "full_shard offload"}, {"train.parallelism": "fsdp", "train.cpu_offload": True}),
        ({"QUANTIZATION_ENABLED": "True"}, {"model.method": "qlora", "train.parallelism": "ddp"}),
        ({"LOGGING_STRATEGY": "epoch"}, {"train.log_steps": 10**9}),
        ({"ENABLE_RDMA": "1", "TORCH_DTYPE": "float16"}, {"network.rdma": "auto", "train.precision": "fp16"}),
        (
            {"PEFT_METHOD_ENABLED": "false"},
            {"model.method": "full", "lora.rank": 8, "lora.alpha": 16, "lora.dropout": 0, "lora.target_modules": []},
        ),
    ],
)
def test_variables_that_are_more_than_a_new_name(variables, expected):
    base, given = (translate.variables(FINE_TUNING | extra, "out") for extra in ({}, variables))
    assert changed(given, base) == expected
    assert bool(given.notes) == ("model.method" in expected)


def test_fsdp_config_reads_booleans_as_words(tmp_path):
    (tmp_path / "c.json").write_text('{"fsdp_offload_params": "True", "fsdp_forward_prefetch": "True", "typo": 1}')
    made = translate.variables(FINE_TUNING | {"FSDP_CONFIG": str(tmp_path / "c.json")}, "out")
    assert made.settings().train.cpu_offload and made.notes == ["typo in FSDP_CONFIG: not known, and without effect"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LORA_R": "0"}, "LORA_R is '0', but should be greater"),
        ({"FSDP": "zero3"}, "FSDP is 'zero3', but should be one of"),
        ({"BACKEND": "mpi"}, "nccl, rccl, gloo"),
        ({"FSDP_CONFIG": "absent.json"}, "FSDP_CONFIG: absent.json cannot be read"),
        ({"QUANTIZATION_ENABLED": "true", "PEFT_METHOD": "none"}, "needs adapters"),
        ({"TRAINING_DATA_PATH": " "}, "TRAINING_DATA_PATH is not set"),
    ],
)
def test_a_refusal_names_the_variable(variables, message):
    with pytest.raises(InputError, match=message):
        translate.variables(translate.known_variables(FINE_TUNING | variables), "out").settings()


def test_a_nodes_place_is_the_operators_or_else_a_live_nodes(tmp_path, monkeypatch):
    for name in ("PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID", "RANK", "PET_MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "address").write_text("a node that has died")
    with nodes.place(2, tmp_path, ["lo"]) as first, nodes.place(2, tmp_path, []) as second:
        assert (first, second) == ((0, "127.0.0.1"), (1, "127.0.0.1"))
        with pytest.raises(InputError, match="already use"), nodes.place(2, tmp_path, []):
            pass
    monkeypatch.setattr(socket, "gethostname", lambda: "resnet50-worker-0")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("MASTER_ADDR", "resnet50-master-0")
    with nodes.place(2, tmp_path, []) as found:
        assert found == (1, "resnet50-master-0")
