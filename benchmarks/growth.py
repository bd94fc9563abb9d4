"""How the report and long conversations grow, and what oversized inputs cost to refuse."""

import contextlib
import functools
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet

from benchmarks.compare import ROUNDS, compare
from trainlane import console, host
from trainlane.data.sources import Source
from trainlane.data.text import prepare
from trainlane.report import page
from trainlane.report.facts import Facts
from trainlane.settings import dump, load
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.observations import Observations, Survey, TimeSplit, Transport
from trainlane.workspace.records import Attempt, RunState

_NODES, _GPUS, _SECONDS, _INTERVAL = 128, 8, 3 * 86_400, 5
_TARGET_SECONDS = 10
_CAP = 2_000_000_000
_TIMEOUT = 180
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SENTENCE = "The quick brown fox jumps over 12 lazy dogs.\n"


def _samples() -> str:
    """A node's hardware samples, with an interface and an RDMA port for each GPU."""
    gauges = {"use_percent": 100, "memory_bytes": 8e10, "power_watts": 700}
    columns = {f"gpu{gpu}_{name}": top for gpu in range(_GPUS) for name, top in gauges.items()}
    columns |= {"cpu_percent": 100, "memory_bytes": 1e12, "memory_percent": 100}
    columns |= {f"disk_{name}": 1e9 for name in ("used_bytes", "free_bytes", "read_bytes_per_s", "write_bytes_per_s")}
    for port in range(_GPUS):
        columns |= {f"net{port}_{way}_bytes_per_s": 1e4 for way in ("rx", "tx")}
        rates = {"received_bytes": 2e10, "sent_bytes": 2e10, "errors": 0, "congestion": 100}
        columns |= {f"mlx5_{port}:1_rdma_{name}_per_s": top for name, top in rates.items()}
    times = np.arange(_INTERVAL, _SECONDS + 1, _INTERVAL)
    values = np.random.default_rng(0).random((len(times), len(columns))) * list(columns.values())
    text, header = io.StringIO(), ",".join(["elapsed_seconds", *columns])
    np.savetxt(text, np.column_stack([times, values]), "%.3f", ",", header=header, comments="")
    return text.getvalue()


def _large_run(scratch: Path) -> RunFolder:
    run, ranks, steps = Workspace.at(scratch).run("large"), _NODES * _GPUS, _SECONDS * 2
    times = {"started": 0, "ended": _SECONDS}
    attempt = Attempt(number=1, stage="train", job="job", launcher="slurm", world_size=ranks, cause="finished", **times)
    run.plan.parent.mkdir(parents=True)
    run.save_state(RunState(attempts=[attempt]))
    run.settings.write_text(dump(load("quickstart")))
    rows = ({"step": n, "loss": 1 / n, "learning_rate": 0.1, "throughput": 1e6} for n in range(10, steps, 10))
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run.attempt(attempt.name).path.mkdir(parents=True)
    files = Observations(run.attempt(attempt.name))
    (samples := scratch / "samples.csv").write_text(_samples())
    for node in range(_NODES):
        name, own = f"gpu{node}", range(node * _GPUS, (node + 1) * _GPUS)
        transports = [Transport(kind="rdma", rank=rank, node=node, devices=["mlx5_0:1"], channels=8) for rank in own]
        survey = Survey(node=node, host=name, label=name, gpus=["H100"] * _GPUS, transports=transports)
        survey.save(files.survey(node), durable=False)
        files.hwstat(name).hardlink_to(samples)
        for rank in own:
            seconds = {"data": 0.05 * _SECONDS, "compute": 0.85 * _SECONDS, "communication": 0.1 * _SECONDS}
            waits = dict.fromkeys(range(steps - 200, steps), 0.05)
            split = TimeSplit(rank=rank, node=node, host=name, steps=steps, seconds=seconds, recent_waits=waits)
            split.save(files.split(rank), durable=False)
    return run


def report_scale(scratch: Path) -> dict[str, Any]:
    """Seconds for the report of 128 nodes with 8 GPUs each, over three days. A lower ratio is better."""
    run, rounds = _large_run(scratch), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        page.of_run(Facts(run))
        rounds.append(time.perf_counter() - began)
    ours = float(np.median(rounds))
    print(f"report-scale {ours:.2f} s ({min(rounds):.2f} to {max(rounds):.2f})\n", flush=True)
    row = {"name": "report-scale", "ours": ours, "peer": _TARGET_SECONDS, "peer_name": "the target"}
    return row | {"ratio": ours / _TARGET_SECONDS, "rounds": rounds}


def _model(folder: Path) -> Path:
    """All that `prepare` needs of a model. Its tokens are bytes, which makes the most of them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special).save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    (folder / "model.safetensors").touch()
    return folder


def _conversation(*contents: str) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]}


def _rows(folder: Path, train: list[dict[str, Any]], test: dict[str, Any]) -> Path:
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in train))
    (folder / "test.jsonl").write_text(json.dumps(test))
    return folder


def conversation_length(scratch: Path) -> dict[str, Any]:
    """Seconds to shard a conversation of 10,000 messages, uncut, and one of 1,000. The ratio should be about ten."""
    model, settings = _model(scratch / "model"), load("lora", ["data.max_seq_length=1048576"])

    def shard(source: Path) -> int:
        (into := scratch / "out").mkdir()
        with contextlib.redirect_stdout(io.StringIO()):
            prepare.write(Source(source, ""), settings, model, into)
        shutil.rmtree(into)
        return 1

    long, short = (
        functools.partial(shard, _rows(scratch / str(n), [_conversation(*[_SENTENCE] * n)], _conversation("a", "b")))
        for n in (10_000, 1000)
    )
    short()  # imports
    return compare("conversation-length", long, {"a tenth of the messages": short}, in_seconds=True)


def _tables(scratch: Path) -> Iterator[tuple[str, Path]]:
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 256, ["a " * 4_000_000])
    parts = pyarrow.DictionaryArray.from_arrays([0] * 4000, ["a " * 500_000])
    tables = {
        "a row of 25M characters": {"text": ["a", "a " * 12_500_000]},
        "256 rows of 8 MB": {"text": repeated},
        "a list of 4,000 texts of 1 MB": {"text": ["a"], "parts": pyarrow.ListArray.from_arrays([0, 4000], parts)},
    }
    for number, (name, columns) in enumerate(tables.items()):
        table, path = pyarrow.table(columns), scratch / f"table-{number}"
        pyarrow.parquet.write_table(table, path.with_suffix(".parquet"), compression="zstd", store_schema=False)
        pyarrow.feather.write_feather(table, path.with_suffix(".arrow"), compression="zstd")
        yield f"Parquet, {name}", path.with_suffix(".parquet")
        yield f"Arrow, {name}", path.with_suffix(".arrow")


def _inputs(scratch: Path) -> Iterator[tuple[str, int, list[str]]]:
    """Each with its name, the exit code that it should give, and the command's arguments."""
    here = ["--workspace", str(scratch / "workspace")]
    text = ["prepare", "lora", *here, f"model.name={_model(scratch / 'model')}"]
    for name, path in _tables(scratch):
        yield name, 2, [*text, f"data.source={path}"]
    images = {"image": pyarrow.DictionaryArray.from_arrays([0] * 256, [bytes(100_000_000)]), "label": [0, 1] * 128}
    pyarrow.parquet.write_table(pyarrow.table(images), scratch / "x.parquet", compression="zstd", store_schema=False)
    yield "Parquet, 256 images of 100 MB", 2, ["prepare", "quickstart", *here, f"data.source={scratch / 'x.parquet'}"]

    aliases = f"[&long {'a' * 500_000}{', *long' * 20_000}]"
    (scratch / "recipe.yaml").write_text(f"data: {{classes: {aliases}}}")
    (scratch / "job.yaml").write_text(f"kind: PyTorchJob\nmetadata: {{labels: {{a: {aliases}}}}}")
    yield "a recipe with 20,000 aliases", 2, ["prepare", str(scratch / "recipe.yaml"), *here]
    yield "a manifest with 20,000 aliases", 2, ["import", str(scratch / "job.yaml")]
    override = f"data.classes=[&a {'a' * 60_000}{',*a' * 20_000}]"
    yield "an override with 20,000 aliases", 2, ["prepare", "quickstart", *here, override]

    chat = _rows(scratch / "chat", [_conversation("a", "b")], _conversation("a", "b"))
    templates = {
        "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ 1 }}",
        "makes 10 GB": "{{ messages[0].content * 10**10 }}",
        "writes 100M characters": "{{ messages[0].content * 10**8 }}",
    }
    for name, template in templates.items():
        yield f"a template that {name}", 2, [*text, f"data.source={chat}", f"data.chat_template={template}"]

    for setting in (
        "train.batch_size=100000000",
        "cluster.nodes=4096",
        "train.workers=100000",
        "data.image_size=1000000",
    ):
        yield setting, 2, ["run", "quickstart", *here, setting]

    long = _SENTENCE * (16_000_000 // len(_SENTENCE))
    documents = {
        "text": ({"text": long}, {"text": "a"}),
        "response": ({"prompt": "a", "response": long}, {"prompt": "a", "response": "b"}),
        "message": (_conversation("a", "b", long, "c"), _conversation("a", "b")),
    }
    for name, (row, small) in documents.items():
        yield f"allowed: a {name} of 16M characters", 0, [*text, f"data.source={_rows(scratch / name, [row], small)}"]


def _memory(processes: list[psutil.Process]) -> int:
    """With each shared page counted once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def _capped(arguments: list[str]) -> dict[str, Any]:
    """Each process is held to the cap by the kernel, and all of them together by being watched."""
    began, peak = time.perf_counter(), 0
    command = subprocess.Popen(
        [sys.executable, "-m", "trainlane", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        preexec_fn=functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (_CAP, _CAP)),
    )
    while command.poll() is None:
        family = host.family(command.pid)
        peak = max(peak, _memory(family))
        if peak > _CAP or time.perf_counter() - began > _TIMEOUT:
            host.send(family)
        time.sleep(0.05)
    return {"seconds": time.perf_counter() - began, "memory_bytes": peak, "exit_code": command.returncode}


def oversized_inputs(scratch: Path) -> dict[str, Any]:
    """The slowest refusal in seconds, under a cap of 2 GB. `wrong` names the inputs that gave another exit code."""
    found, refusals, wrong = {}, [], []
    for name, expected, arguments in _inputs(scratch):
        result = found[name] = _capped(arguments)
        if expected:
            refusals.append(result["seconds"])
        if result["exit_code"] != expected:
            wrong.append(name)
        print(
            f"oversized-inputs {name:44} {result['seconds']:6.1f} s {console.size(result['memory_bytes']):>9}  "
            f"exit code {result['exit_code']}{f', and not {expected}' if name in wrong else ''}",
            flush=True,
        )
    row = {"name": "oversized-inputs", "ours": max(refusals), "peer": _TARGET_SECONDS, "peer_name": "the target"}
    return row | {"ratio": max(refusals) / _TARGET_SECONDS, "wrong": wrong, "inputs": found}
