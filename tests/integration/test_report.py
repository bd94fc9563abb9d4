"""The verdict and the page, from real ranks and from records that stand for hardware we lack."""

import html
import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.command import trainlane
from tests.support.ranks import job
from tests.support.reports import MARKUP, Parsed, attempt, make_run, shown
from trainlane import client, console
from trainlane.data.shards.format import MANIFEST, Manifest, Shard, Split
from trainlane.report import charts, inputs, learning, page, speed, verdict
from trainlane.report.facts import Facts
from trainlane.stages import results
from trainlane.workspace import nccl_log
from trainlane.workspace.observations import Observations, Probe, Reads, TimeSplit
from trainlane.workspace.records import Failure, Verdict


def splits(*ranks):
    """Each rank's milliseconds a step on data, compute and communication."""
    return [
        TimeSplit(
            rank=rank,
            node=rank // 2,
            host=f"gpu{rank // 2}",
            steps=100,
            seconds=dict(zip(speed.STEP, (ms / 10 for ms in times), strict=True)),
            recent_waits=dict.fromkeys(range(2, 102), times[2] / 1000),
        )
        for rank, times in enumerate(ranks)
    ]


@pytest.mark.parametrize(
    ("ranks", "headline", "words"),
    [
        ([(1, 90, 9), (1, 95, 4)], "compute", "cluster.nodes"),
        ([(1, 99, 0)], "compute", "99%"),
        ([(60, 35, 5)] * 2, "data", "train.workers"),
        ([(1, 30, 69)] * 4, "communication", "train.accumulation_steps"),
        ([(1, 30, 69)] * 3 + [(1, 95, 4)], "compute on rank 3", "node 1 (gpu1), spent 95 ms"),
        ([(66, 30, 4), (1, 30, 69)], "data on rank 0", "storage"),
        ([(1, 95, 4)] * 2 + [(1, 30, 69)] * 2, "compute on ranks 0-1", "(gpu0)"),
        ([(1, 10, 989), (1, 20, 979)], "communication", "network.rdma"),
    ],
)
def test_what_limited_speed(ranks, headline, words):
    found = speed.limit(splits(*ranks), {}, is_tcp=True)
    assert found.headline == f"Limited by {headline}" and words in str(found)


PHOTOS = {"raw": False, "longest_side": 4032}
H100 = "NVIDIA H100 80GB HBM3"


def waiting_run(space, *overrides, details=PHOTOS, times=(60, 35, 5), **fields):
    """On two nodes of 8 cores, with steps of 100 ms."""
    given = ["cluster.nodes=2", "cluster.procs_per_node=1", *overrides]
    run = make_run(space, "run", *given, attempts=[attempt(launcher="slurm")], kinds=["roce", "roce"])
    files = Observations(run.attempt("train-1"))
    for survey in files.surveys():
        survey.model_copy(update={"cores": 8}).save(files.survey(survey.node))
    usual = {"reading_share": 0.1, "loader_threads": 7, "device": H100, "precision": "bfloat16"}
    for split in splits(times, times):
        split.model_copy(update=usual | fields).save(files.split(split.rank))
    (space.datasets / "key").mkdir(parents=True)
    train = Split(samples=1, shards=[Shard(name="", samples=1, bytes=147 * 10**9, xxh128="")])
    Manifest(task="", format="", splits={"train": train}, details=details).save(space.datasets / "key" / MANIFEST)
    return run


def reading(cache, **counts):
    return {"reading_share": 0.9, "reads": Reads(cache=cache, **counts)}


@pytest.mark.parametrize(
    ("overrides", "fields", "said", "unsaid"),
    [
        ([], {}, ["decoding", "data.max_side=400", "cluster.cpus", "data.decoder=gpu"], ["train.workers", "volume"]),
        (["data.image_size=384"], {}, ["data.max_side=688"], []),
        (["data.max_side=400", "data.decoder=gpu", "cluster.cpus=8"], {}, ["cpus above 8"], ["max_side", "decoder"]),
        (["train.workers=2"], {"loader_threads": 2}, ["train.workers from 2 to 7"], []),
        ([], {"device": "AMD Instinct MI250X"}, ["max_side"], ["decoder"]),
        ([], {"details": {"raw": True, "longest_side": 28}}, ["cluster.cpus"], ["max_side", "decoder"]),
        ([], reading("full"), ["out of room", "147.0 GB", "TRAINLANE_SHARD_CACHE", "max_side"], ["cpus", "decoder"]),
        ([], reading("no disk"), ["no local disk", "faster volume"], ["cpus"]),
        ([], reading("off"), ["unset TRAINLANE_SHARD_CACHE"], ["cpus"]),
        ([], reading("on", volume_bytes=9), ["faster volume"], ["TRAINLANE"]),
        ([], reading("on", volume_bytes=1, cache_bytes=9), ["faster local disk"], ["volume"]),
    ],
)
def test_the_advice_on_the_input_fits_its_cause_and_the_settings(space, overrides, fields, said, unsaid):
    run, lines = waiting_run(space, *overrides, **fields), []
    with console.sent_to(lambda event: lines.append(event.text)):
        inputs.note_if_limiting(run)
    statement = verdict.of_machines(Facts(run))[1]
    assert statement.headline == "Limited by data" and len(lines) == 1
    for text in (str(statement), *lines):
        assert [words for words in said if words not in text] == [words for words in unsaid if words in text] == []


@pytest.mark.parametrize(
    ("device", "precision", "words"),
    [
        (H100, "bfloat16", "(MFU) was 10.0%"),
        (H100, "float32", "(MFU) was 20.0%"),
        ("NVIDIA H100 PCIe", "float16", "(MFU) was 13.1%"),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", "(MFU) was 31.7%"),
        ("AMD Instinct MI250X", "bfloat16", "(MFU) was 51.6%"),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "bfloat16", "is not known"),
        ("NVIDIA RTX A4000", "bfloat16", "is not known"),
        ("", "float32", "for each rank"),
    ],
)
def test_mfu_is_given_only_where_the_peak_is_known(space, capsys, device, precision, words):
    run = waiting_run(space, times=(1, 95, 4), step_flops=9.89e12, device=device, precision=precision)
    inputs.note_if_limiting(run)
    text = Parsed(page.of_run(Facts(run))).text
    assert words in text and "98.9 TFLOP/s" in text and ("utilisation" in text) == ("MFU" in words)
    assert not capsys.readouterr().out


def test_ranks_that_take_turns_at_being_slow_do_not_put_the_blame_on_the_network():
    uneven = splits((0, 65, 35), (0, 65, 35))
    for split in uneven:
        split.recent_waits = {step: 0.068 if (step + split.rank) % 2 else 0.002 for step in split.recent_waits}
    found = speed.limit(uneven, {}, is_tcp=True)
    assert found.headline == "Limited by compute" and "33% in which ranks waited" in found.text


def slow_second_rank(attempt, rank):
    from trainlane.tasks.image_classification.task import ImageClassification as Task

    loss = Task.loss
    Task.loss = lambda *arguments: time.sleep(0.5 * rank) or loss(*arguments)


def test_real_ranks_leave_a_time_split_and_tensorboard_events(space, digits):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = [f"data.source={digits}", "model.name=mnist-cnn", "train.batch_size=4", "train.log_steps=2"]
    trained = job(space, "run", *options, "train.max_steps=6", ranks=2, hook=slow_second_rank)
    assert trained.outcome.finished
    files, run = Observations(trained.attempt), trained.attempt.run
    assert speed.limit(files.splits(), {}, is_tcp=False).headline == "Limited by compute on rank 1"
    assert nccl_log.summarize(Probe.load(files.probe).transports)[0] == "TCP on loopback"
    assert job(space, "run", *options, "train.max_steps=8", ranks=2).outcome.step == 8
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [2, 4, 6, 8]
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in run.metric_rows()])


@pytest.mark.parametrize(
    ("kinds", "rate", "level", "words"),
    [
        (["gpudirect"] * 2, "2e8", "ok", "with GPUDirect. The RDMA port counters confirm it: 2.0 GB sent."),
        (["gpudirect"] * 2, "0", "warning", "counters did not move"),
        (["gpudirect"] * 2, "", "ok", "counters are unavailable"),
        (["roce", "roce", "socket", "roce"], "2e8", "warning", "but rank 2 used TCP over net1"),
        (["socket"] * 2, "0", "warning", "a fallback from RDMA"),
        (["one-node"], "0", None, "not exercised"),
    ],
)
def test_the_transport_is_backed_by_counters_and_a_fallback_is_stated(space, kinds, rate, level, words):
    run = make_run(space, kinds=kinds)
    for node in range(len(kinds)):
        table = f"elapsed_seconds,gpu0_use_percent,gpu1_use_percent,mlx5_4:1_rdma_sent_bytes_per_s\n5,90,96,{rate}\n"
        Observations(run.attempt("train-1")).hwstat(f"gpu{node}").write_text(table)
    results.write(run, status="succeeded")
    assert verdict.statements(Facts(run))[1].level == level
    assert words in shown(run) and "1 x H100 93%" in shown(run)


def test_foreign_text_stays_text(space):
    run = make_run(space, "a<b>&c", f"model.name={json.dumps(MARKUP)}", rows=[{"step": n, MARKUP: n} for n in (1, 2)])
    (space.datasets / "key").mkdir(parents=True)
    splits = {"train": Split(samples=9, shards=[])}
    manifest = Manifest(task="", format="", splits=splits, notes=["3 rows cut"], warnings=[f"skipped SOURCE/{MARKUP}"])
    manifest.save(space.datasets / "key/manifest.json")
    evaluation = {
        "accuracy": 0.5,
        "per_class": [{"class": name, "samples": 1, "accuracy": 0.5} for name in (MARKUP, "猫\x00\x1b[31m\udcff")],
        "confusion_matrix": [[1, 0], [1, 0]],
        "generations": [{"prompt": f"say {MARKUP}", "output": "</dd>"}],
    }
    results.write(run, status="succeeded", evaluation=evaluation)
    text = shown(run)
    assert all(part in text for part in ("a<b>&c", f"say {MARKUP}", "</dd>", " 猫 ", "3 rows cut", f"{MARKUP} 50.0%"))
    assert f"skipped sample://fashion-mnist/{MARKUP}" in text


def test_a_failed_run_has_its_cause_its_log_and_each_attempt(space):
    first = attempt(cause="preempted", message="Node 1 was evicted.", last_step=40, steps_lost=10, step_seconds=80)
    second = attempt(2, cause="error", message="Rank 1 failed.", first_step=30, last_step=30)
    run = make_run(space, attempts=[first, second], rows=[{"step": 10, "loss": float("nan")}, {"step": 20, "loss": 1}])
    folder = run.attempt("train-2")
    Failure(cause="peer", message="reset", node=0, rank=0, traceback="ConnectionReset").save(folder.rank_failure(0))
    Failure(cause="error", message="no", node=1, rank=1, time=9, traceback="KeyError: 7").save(folder.rank_failure(1))
    folder.log(1).write_bytes(b"\xff early\n" * 9000 + MARKUP.encode())
    results.write_failure(run, "Rank 1 failed.\nLower the rate.")
    text = shown(run)
    assert text.index("Failed Rank 1 failed. Lower the rate.") < text.index("KeyError: 7") < text.index(MARKUP)
    assert "0 to 40 10 60% preempted: Node 1 was evicted." in text and "ConnectionReset" not in text


def test_a_run_that_failed_before_any_job_has_a_report(space):
    run = make_run(space, attempts=[])
    results.write_failure(run, "No mirror answered.")
    assert all(words in shown(run) for words in ("No mirror answered.", "Not exercised", "Not measured", "resnet8"))


def test_a_rejected_run_gives_the_gates_reason(space):
    run = make_run(space, "run", "gate.metric=perplexity", "gate.max=5")
    results.write(run, status="succeeded")
    assert "The gate has yet to judge" in shown(run)
    gate = Verdict(passed=False, reason="perplexity 6.5 is above gate.max=5", metric="perplexity", value=6.5)
    results.write(run, status="rejected", gate=gate, evaluation={"perplexity": 6.5, "base_perplexity": 40.0})
    assert "Rejected: perplexity 6.5" in shown(run)
    assert "The gate refused the model: perplexity 6.5 is above gate.max=5." in shown(run)
    assert "perplexity 6.5, where the base model has 40." in shown(run)


def test_a_model_that_has_learnt_nothing_is_doubted():
    classes = [{"class": name, "samples": count, "accuracy": 0.5} for name, count in (("a", 21), ("b", 8))]
    assert "commonest class" in learning.sanity_warning({"accuracy": 21 / 29, "per_class": classes})
    assert not learning.sanity_warning({"accuracy": 22 / 29, "per_class": classes})
    assert "base model" in learning.sanity_warning({"perplexity": 9.0, "base_perplexity": 8.0})
    assert not learning.sanity_warning({"perplexity": 7.0, "base_perplexity": 8.0})
    assert not learning.sanity_warning({"f1": 0.0})
    unchanged = {"perplexity": 2.5, "base_perplexity": 5.4, "last_number": 0.02, "base_last_number": 0.02}
    assert "base model's by last_number" in learning.sanity_warning(unchanged)
    assert not learning.sanity_warning(unchanged | {"exact_match": 0.01, "base_exact_match": 0.0})


def test_a_large_run_gives_a_small_page(space):
    run = make_run(
        space, rows=[{"step": n, "loss": 1 / n, "throughput": 5e4} for n in range(1, 20_000)], kinds=["roce"]
    )
    for split in splits(*[(1, 30, 69)] * 99, (1, 95, 4)):
        split.save(Observations(run.attempt("train-1")).split(split.rank), durable=False)
    matrix = [[int(row == column or column == row % 7) for column in range(200)] for row in range(200)]
    results.write(run, status="succeeded", evaluation={"confusion_matrix": matrix})
    assert run.report.stat().st_size < 120_000
    assert all(words in shown(run) for words in ("rank 99 gpu49 slow", "32 busiest of 100", "(others)"))


def test_the_report_reaches_kfp_and_a_fault_in_it_does_not_fail_the_run(space, monkeypatch, capsys):
    run = make_run(space)
    results.write(run, status="succeeded")
    artifact = space.root / "artifacts/report"
    results.attach_report(run, SimpleNamespace(path=str(artifact)))
    assert artifact.read_text() == run.report.read_text()
    monkeypatch.setattr(page, "of_run", lambda _: 1 / 0)
    assert results.write(run, status="failed", error="no").status == "failed"
    assert "report could not be written" in capsys.readouterr().out and not run.report.exists()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=300), st.booleans())
def test_any_curve_stays_inside_its_chart(values, from_zero):
    if drawn := charts.chart("loss", {"training": list(enumerate(values))}, from_zero=from_zero):
        heights = [float(point.split(",")[1]) for point in drawn.lines[0].path.split()]
        assert charts.TOP <= min(heights) <= max(heights) <= charts.BOTTOM and 2 <= len(drawn.y_ticks) <= 8


def test_report_and_compare_as_commands_and_in_a_notebook(space, tmp_path):
    for name, rate, accuracy in (("tcp", 100, 0.81), ("roce", 250, 0.8125)):
        mode, kind = ("off", "socket") if name == "tcp" else ("require", "gpudirect")
        rows = [{"step": 10, "loss": 1.0, "throughput": rate}]
        run = make_run(space, name, f"network.rdma={mode}", rows=rows, kinds=[kind] * 2)
        results.write(run, status="succeeded", evaluation={"accuracy": accuracy})
    run.result.unlink()
    printed = trainlane("report", "roce", "--workspace", space.root).stdout
    assert "Not finished" in printed and printed.splitlines()[-1] == str(run.report) and "Not finished" in shown(run)
    results.write(run, status="succeeded", evaluation={"accuracy": 0.8125})

    output = tmp_path / "both.html"
    printed = trainlane("compare", "tcp", run.path, "--workspace", space.root, "-o", output).stdout
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {"accuracy 81.00% 81.25%", "network.rdma off require"} <= set(lines) and "train.epochs" not in printed
    assert {"throughput 100 samples/s 250 samples/s (2.50x)", "transport TCP over net1 RoCE with GPUDirect"} <= set(
        lines
    )
    assert "svg" in Parsed(output.read_text()).tags

    assert html.escape(run.report.read_text()) in client.report("roce", workspace=space.root)._repr_html_()
    for runs, words in ((["tcp"], "two or more"), (["tcp", "rocee"], "roce")):
        with pytest.raises(client.InputError, match=words):
            client.compare(runs, workspace=space.root)
    with pytest.raises(client.InputError, match="Cannot write"):
        client.report("tcp", workspace=space.root, output=run.result)


def slow_backward_on_second_rank(attempt, rank):
    from trainlane.training.stopwatch import Stopwatch

    backward = Stopwatch.backward
    Stopwatch.backward = lambda *arguments: time.sleep(0.3 * rank) or backward(*arguments)


def test_under_fsdp_the_wait_for_a_slow_rank_counts_as_communication(space, digits):
    options = [f"data.source={digits}", "model.name=mnist-cnn", "train.batch_size=4", "train.parallelism=fsdp"]
    trained = job(space, "run", *options, "train.max_steps=5", ranks=2, hook=slow_backward_on_second_rank)
    first, second = (split.seconds for split in Observations(trained.attempt).splits())
    slept = 4 * 0.3  # the first step is not timed
    assert first["communication"] > slept / 2 and second["compute"] >= slept
