"""Users' own scripts and tasks, the examples among them."""

import functools
import json
import os
import shlex
import textwrap

import pytest
import torch

from tests.support import tiny_models
from tests.support.command import ROOT, processes, result, trainlane
from tests.support.ranks import job, largest_difference
from trainlane.errors import InputError, TrainlaneError
from trainlane.settings import dump, load
from trainlane.stages import own_code
from trainlane.stages.locate import locate
from trainlane.training.monitor import RankMonitor
from trainlane.training.script import read_metrics
from trainlane.workspace.records import Heartbeat

EXAMPLES = ROOT / "examples"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def own_job(space, name, *overrides, recipe="quickstart", **options):
    """Real ranks, after what the train step does for them."""
    run, settings = space.run(name), locate(load(recipe, overrides), space, [space.root])
    for folder in (run.model, run.checkpoints) if settings.train.script else (run.path,):
        folder.mkdir(parents=True, exist_ok=True)
    own_code.copy(settings, run)
    return job(space, name, *overrides, recipe=recipe, **options)


def _stop_at(step, attempt, rank):
    """Have the last rank hear a request to stop, as the given step begins."""
    RankMonitor.stop_requested = property(
        lambda self: rank == 1 and self.heartbeat.step >= step, lambda self, value: None
    )


def test_an_unchanged_torchrun_program_is_restarted_judged_and_run_again_when_edited(space, tmp_path):
    write(tmp_path / "code/helpers/figure.py", "VALUE = 0.5")
    write(tmp_path / "code/scale.json", "2")
    script = write(
        tmp_path / "code/main.py",
        """
        import json, os, pathlib, sys
        import torch, torch.distributed as dist
        from helpers.figure import VALUE

        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        crashed = pathlib.Path(os.environ["TRAINLANE_CHECKPOINTS"], "crashed")
        if not crashed.exists():
            crashed.touch()
            raise RuntimeError("a passing fault")
        unclosed = open(sys.argv[2], "w")
        unclosed.write(f"{total.item()} {os.environ['TRAINLANE_DATASET']!r}")
        scale = json.load(open(sys.argv[1].partition("=")[2]))
        json.dump({"f1": VALUE / scale, "name": "x"}, open(os.environ["TRAINLANE_METRICS"], "w"))
        """,
    )
    recipe = write(tmp_path / "code/mine.yaml", "train:\n  script: main.py --scale=scale.json $TRAINLANE_OUTPUT/sum")
    arguments = ["run", recipe, "gate.metric=f1", "gate.min=0.4", "--workspace", space.root, "--name", "x"]
    refused, run = trainlane(*arguments, code=3), space.run("x")
    assert "Rank 0 on node 0" in refused.stdout and "RuntimeError: a passing fault. Restart 1" in refused.stdout
    assert "f1 0.25 is below gate.min=0.4" in refused.stderr and "not numbers: name" in refused.stdout
    assert [attempt["cause"] for attempt in result(run)["attempts"]] == ["error", "finished"]
    assert (run.model / "sum").read_text() == "1.0 ''" and run.report.exists() and not processes(space)

    write(script.parent / "helpers/figure.py", "VALUE = 0.9")
    assert "your code has changed" in trainlane(*arguments).stdout
    assert result(run)["evaluation"] == {"f1": 0.45} and (space.models / "mine/current/sum").exists()


def test_the_plain_example_stops_when_asked_and_ends_with_the_same_weights(space, digits):
    settings = [f"data.source={digits}", "train.batch_size=8", f"train.script={EXAMPLES}/plain_script.py --width 32"]
    straight = own_job(space, "straight", *settings, ranks=2)
    assert straight.outcome.step == 4 * 7 and "epoch 4: loss" in straight.log
    assert straight.outcome.evaluation["samples"] == 31 and straight.outcome.evaluation["accuracy"] > 0.9
    assert "epoch" not in straight.attempt.log(1).read_text()

    stopped = own_job(space, "parts", *settings, ranks=2, hook=functools.partial(_stop_at, 10))
    assert (stopped.outcome.finished, stopped.outcome.step) == (False, 10)
    run = own_job(space, "parts", *settings, ranks=2).attempt.run
    assert [row["step"] for row in run.metric_rows()] == list(range(1, 29))
    assert largest_difference(*(torch.load(r.model / "model.pt") for r in (run, straight.attempt.run))) == 0


def test_the_lightning_example_trains_and_continues_on_fewer_ranks(space, digits):
    settings = [f"data.source={digits}", "train.batch_size=8", f"train.script={EXAMPLES}/lightning_script.py"]
    assert own_job(space, "run", *settings, "train.epochs=1", ranks=2, hook=_as_under_torchrun).outcome.step == 7
    continued = own_job(space, "run", *settings, "train.epochs=3", hook=_as_under_torchrun)
    run = continued.attempt.run
    assert continued.outcome.step == 21 and continued.outcome.evaluation["accuracy"] > 0.9
    assert [row["step"] for row in run.metric_rows()] == list(range(1, 22)) and "Restoring states" in continued.log
    assert (run.model / "model.ckpt").exists() and Heartbeat.load(continued.attempt.heartbeat(0)).first_step == 7


def _as_under_torchrun(attempt, rank):
    os.environ.update(TORCHELASTIC_RUN_ID="test", LOCAL_WORLD_SIZE="1")


def test_the_loader_serves_each_sample_once_whatever_the_ranks(space, digits, tmp_path):
    script = write(
        tmp_path / "count.py",
        """
        import json, multiprocessing
        from trainlane.api import join

        job = join()
        loaders = {split: job.loader(split) for split in ("train", "eval")}
        seen = {split: [batch["images"].sum((1, 2, 3)).tolist() for batch in loaders[split]] for split in loaders}
        assert [len(seen[split]) for split in seen] == [len(loader) for loader in loaders.values()]
        (job.output / f"{job.rank}.json").write_text(json.dumps(seen))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(abs, [-1]) == [1]
        """,
    )
    done = own_job(space, "run", f"data.source={digits}", f"train.script={script}", "train.batch_size=5", ranks=3)
    assert done.outcome.finished
    seen = [json.loads((done.attempt.run.model / f"{rank}.json").read_text()) for rank in range(3)]
    assert [len(rank["train"]) for rank in seen] == [7, 7, 7] and sorted(len(rank["eval"]) for rank in seen) == [
        2,
        2,
        3,
    ]
    for split, count in (("train", 103), ("eval", 31)):
        sums = [value for rank in seen for batch in rank[split] for value in batch]
        assert len(sums) == count and len(set(sums)) > 0.9 * count


@pytest.mark.parametrize(
    "handler", ["", "signal.signal(signal.SIGTERM, lambda *_: (open('saved', 'w').close(), sys.exit(0)))"]
)
def test_a_stopped_script_never_counts_as_finished(space, digits, tmp_path, handler):
    text = f"""
        import os, pathlib, signal, sys, time
        {handler}
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        pathlib.Path(os.environ["TRAINLANE_METRICS"]).with_name("save-and-stop").touch()
        time.sleep(200)
        """
    done = own_job(space, "run", f"data.source={digits}", f"train.script={write(tmp_path / 's.py', text)}", ranks=2)
    assert not done.outcome.finished and (done.attempt.run.code / "saved").exists() == bool(handler)


@pytest.mark.parametrize(
    ("text", "cause", "message"),
    [
        ("import sys; sys.exit(3)", "error", "exited with code 3"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "input", "unrecognized arguments: --typo"),
        ("import torch; raise torch.OutOfMemoryError('full')", "gpu-memory", "full"),
    ],
)
def test_a_scripts_failure_is_told_apart(space, digits, tmp_path, text, cause, message):
    script = write(tmp_path / "package/__main__.py", text)
    settings = [f"data.source={digits}", "train.script=-m package --typo", f"train.code={script.parent.parent}"]
    failure = own_job(space, "run", *settings).failure
    assert failure.cause == cause and message in failure.message


@pytest.mark.parametrize(("text", "message"), [("{", "not JSON"), ("[1]", "no object"), ('{"a": NaN}', "a is nan")])
def test_a_bad_metrics_file_is_refused(tmp_path, text, message):
    with pytest.raises(TrainlaneError, match=message):
        read_metrics(write(tmp_path / "metrics.json", text))


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_the_example_task_resumes_exactly(space, digits, parallelism):
    settings = [*shlex.split((EXAMPLES / "own_task.py").read_text().split('"""')[1])[3:], f"train.code={EXAMPLES}"]
    settings += [f"data.source={digits}", "train.batch_size=17", f"train.parallelism={parallelism}"]
    straight = own_job(space, "straight", *settings, ranks=2).weights
    assert own_job(space, "parts", *settings, ranks=2, hook=functools.partial(_stop_at, 5)).outcome.step == 6
    assert largest_difference(straight, own_job(space, "parts", *settings, ranks=2).weights) == 0
    evaluation = own_job(space, "parts", *settings, ranks=3, stage="evaluate").outcome.evaluation
    assert evaluation.keys() == {"samples", "loss", "accuracy"}
    assert evaluation["samples"] == 31 and evaluation["accuracy"] > 0.9


def test_a_text_task_gets_tokens_and_its_frozen_weights_are_exported(space, tmp_path):
    write(
        tmp_path / "code/bigram.py",
        """
        from torch import nn
        from trainlane.api import Task

        class Bigram(Task):
            def build(self):
                assert (self.base_model / "tokenizer.json").exists()
                return nn.Sequential(nn.Embedding(320, 16).requires_grad_(False), nn.Linear(16, 320))

            def score(self, model, batch):
                logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
                loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
                return {"loss": loss, "count": (labels != -100).sum()}
        """,
    )
    recipe = f"""
        task: bigram:Bigram
        data: {{kind: text, source: {tiny_models.counting(tmp_path / "rows")}, max_seq_length: 64}}
        model: {{name: {tiny_models.make(tmp_path / "model")}}}
        train: {{code: {tmp_path / "code"}, batch_size: 2, learning_rate: 0.05, epochs: 3}}
    """
    trained = own_job(space, "run", "train.eval_steps=1", recipe=recipe)
    assert trained.weights.keys() == {"0.weight", "1.weight", "1.bias"}
    before_the_last_step = [row["eval_loss"] for row in trained.attempt.run.metric_rows() if "eval_loss" in row][-1]
    evaluation = own_job(space, "run", recipe=recipe, stage="evaluate").outcome.evaluation
    assert evaluation["samples"] == 7 and evaluation["loss"] == pytest.approx(before_the_last_step, 0.02)
    assert evaluation["loss"] < 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class Mine: pass", "derives from trainlane.api.Task"),
        ("import absent\nclass Mine: pass", "needs the module absent"),
        ("from trainlane.api import Task\nclass Mine(Task): pass", "needs to define build and score"),
    ],
)
def test_a_task_that_is_none_gets_one_message(space, digits, tmp_path, text, message):
    write(tmp_path / "code/mine.py", text)
    failure = own_job(space, "run", f"data.source={digits}", "task=mine:Mine", f"train.code={tmp_path}/code").failure
    assert failure.cause == "input" and message in failure.message


def test_only_code_is_copied_and_a_step_finds_it_again_in_the_workspace(space):
    code = ["train.py", "src/package/a.py", "configs/a.yaml", "named.yaml"]
    for name in (*code, "secret.json", "data/cat/1.png", "venv/pyvenv.cfg", "venv/b.py", "runs/old/code/train.py"):
        write(space.root / name, "")
    given = load("train: {script: train.py named.yaml, files: configs}")
    settings, run = locate(given, space, [space.root]), space.run("new")
    assert settings.train.code == "." and locate(load(dump(settings)), space, [space.root]) == settings
    run.path.mkdir()
    own_code.copy(settings, run)
    assert sorted(str(path.relative_to(run.code)) for path in run.code.rglob("[!.]*.*")) == sorted(code)
    assert not own_code.is_outdated(settings, run)
    (space.root / "src/package/a.py").unlink()
    write(run.code / "the script's own.txt", "")
    assert own_code.is_outdated(settings, run)
    own_code.copy(settings, run)
    assert not (run.code / "src/package/a.py").exists() and (run.code / "the script's own.txt").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.script=absent.py"], "absent.py does not exist.*in the workspace's PVC"),
        (["train.script=torchrun good.py"], "only the Python file"),
        (["train.script=broken.py"], "broken.py, line 2 is not valid Python"),
        (["train.script=good.py 'open"], "quote that is not closed"),
        (["train.script=good.py $TRAINLANE_OUT"], r"uses \$TRAINLANE_OUT"),
        (["train.script=good.py", "train.files=../x"], "train.files"),
        (["train.script=good.py", "task=good:Mine"], "Remove one"),
        (["task=good:Mien"], "has no class Mien"),
        (["task=absent:Mine"], "no absent.py in"),
        (["task=good.py:Mine"], "as `import` would"),
        (["task=classification"], "module:Class"),
        (["train.code=."], "has neither"),
        (["task=good:Mine", "data.kind=files"], "only to train.script"),
    ],
)
def test_mistakes_are_found_in_planning(space, tmp_path, overrides, message):
    write(tmp_path / "good.py", "class Mine: pass")
    write(tmp_path / "broken.py", "\ndef (")
    with pytest.raises(InputError, match=message):
        locate(load("quickstart", overrides), space, [tmp_path])
