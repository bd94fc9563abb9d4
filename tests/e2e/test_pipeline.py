"""The whole pipeline, through the command."""

import json
import re
import shutil
import signal

import pytest
import yaml
from PIL import Image

from tests.support import samples, steps
from tests.support.command import finish, processes, result, start, trainlane, wait_for
from trainlane.client.cleaning import clean
from trainlane.pipelines import COMPILED, train
from trainlane.stages.evaluate import scores
from trainlane.workspace import Workspace

SMALL = ["model.name=mnist-cnn", "train.max_steps=1"]


def test_the_committed_pipeline_is_current(tmp_path):
    train.write(tmp_path / "train.yaml")
    fresh, committed = (re.sub("sdkVersion: .*", "", path.read_text()) for path in (tmp_path / "train.yaml", COMPILED))
    assert fresh == committed, "run `make pipeline`"


def test_no_step_is_cached_or_installs_anything_and_every_parameter_is_described():
    root = next(yaml.safe_load_all(COMPILED.read_text()))["root"]
    assert not any(task["cachingOptions"] for task in root["dag"]["tasks"].values())
    assert all(parameter["description"] for parameter in root["inputDefinitions"]["parameters"].values())
    assert "pip install" not in COMPILED.read_text()


def test_data_is_rebuilt_on_an_emptied_volume_and_when_one_file_changes(space, tmp_path):
    source = samples.idx_folder(tmp_path / "in", zipped=False)

    def data_of(name):
        return steps.run(space, name, f"data.source={source}", *SMALL).result.dataset

    first = data_of("first")
    shutil.rmtree(space.root)
    rebuilt, unchanged = data_of("first"), data_of("unchanged")
    (source / "train-labels-idx1-ubyte").write_bytes(samples.idx_bytes((samples.pictures(103)[1] + 1) % 4))
    changed = data_of("changed")
    assert [data.reused for data in (first, rebuilt, unchanged, changed)] == [False, False, True, False]
    assert first.path == rebuilt.path == unchanged.path != changed.path


def test_a_run_follows_a_clean_up_and_ranks_ask_the_server_nothing(space, web, digits):
    tasks = next(yaml.safe_load_all(COMPILED.read_text()))["root"]["dag"]["tasks"]
    assert tasks.keys() == {"plan", "download", "shard", "train", "evaluate", "promote"}  # none makes a claim
    given = [f"data.source={web.put('/digits.tgz', samples.tar_bytes(samples.files_of(digits)))}", *SMALL]
    first = steps.run(space, "first", *given)
    assert [method for method, _, _ in web.requests] == ["GET"]
    assert first.run.path in clean(lambda offered: True, days=0, workspace=space.root)
    second = steps.run(space, "second", *given).result
    assert second.status == "succeeded" and not second.dataset.reused


def test_from_a_signed_url_to_a_prediction_on_two_by_two(tmp_path, web, digits):
    space = Workspace.at(tmp_path / "my python3.11 work")
    url = web.put("/digits.tgz", samples.tar_bytes(samples.files_of(digits)))
    settings = ["cluster.procs_per_node=2", "model.name=mnist-cnn", "train.batch_size=4", "train.epochs=3"]
    arguments = ["quickstart", f"data.source={url}?Signature=s3cret", *settings, "--workspace", space.root]
    (scratch := tmp_path / "my tmp").mkdir()
    output = trainlane("run", *arguments, "--name", "a b", env={"TMPDIR": str(scratch)}).stdout
    assert [path.name for path in scratch.iterdir() if "inductor" not in path.name] == []  # torch's cache stays
    run = space.run("a b")
    first = result(run)
    assert (first["status"], first["world_size"], first["steps"]) == ("succeeded", 4, 21)
    assert first["evaluation"]["samples"] == 31 and first["evaluation"]["accuracy"] > 0.9
    assert not first["dataset"]["reused"] and not processes(space)
    assert re.findall(r"(?m)^[a-z]+$", output) == ["plan", "download", "shard", "train", "evaluate", "promote"]
    assert str(run.model) in output and "KFP" not in output and "\x1b" not in output
    assert [path for _, path, _ in web.transfers] == ["/digits.tgz?Signature=s3cret"]
    assert "s3cret" not in output and not any(b"s3cret" in text for text in samples.files_of(space.root).values())

    assert "already trained" in trainlane("run", *arguments, "--name", "a b").stdout
    again = result(run)
    assert again["dataset"]["reused"] and again["attempts"] == first["attempts"] and len(web.transfers) == 1

    refusal = trainlane("run", *arguments, "train.seed=1", "--name", "a b", code=2).stderr
    assert "train.seed: 0 -> 1" in refusal and result(run) == again

    Image.fromarray(samples.pictures(3)[0][2]).resize((30, 30)).convert("RGB").save(tmp_path / "two.png")
    answer = trainlane("predict", "a b", tmp_path / "two.png", "--workspace", space.root, "--json").stdout
    assert json.loads(answer)[0]["output"] == "2"


def test_a_failing_rank_fails_the_run_with_its_own_error(space, digits):
    settings = ["quickstart", f"data.source={digits}", "--workspace", space.root]
    # `run` must reuse what `prepare` wrote.
    shard = space.root / trainlane("prepare", *settings).stdout.splitlines()[-1] / "train-000000.tar"
    content = bytearray(shard.read_bytes())
    content[600] ^= 1
    shard.write_bytes(content)
    error = trainlane("run", *settings, "--name", "x", code=1).stderr
    assert re.search(r"train-000000\.tar is corrupt.*rank \d on node \d", error)
    recorded = result(space.run("x"))
    assert recorded["status"] == "failed" and len(recorded["attempts"]) == 1 and not processes(space)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_nodes_start_leaves_no_process(space, digits, number):
    running = start("run", "quickstart", f"data.source={digits}", "--workspace", space.root)
    wait_for(lambda: processes(space, "torch.distributed.run"))
    running.send_signal(number)
    if number == signal.SIGKILL:
        finish(running, -number)
        wait_for(lambda: not processes(space), 30)
    else:
        assert f"Stopped by {number.name}" in finish(running, 1).stderr
        assert not processes(space)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epoch=1", "Did you mean"),
        ("data.source=nowhere", "does not exist"),
        ("--name=../x", "cannot name a run"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(space, argument, message):
    failed = trainlane("run", "quickstart", argument, "--workspace", space.root, code=2)
    assert message in failed.stderr and len(failed.stderr.splitlines()) == 1 and not space.root.exists()


def test_a_large_confusion_matrix_is_cut_down_without_losing_a_sample():
    matrix = [[(row * column) % 7 for column in range(100)] for row in range(100)]
    shown = scores({"confusion_matrix": matrix, "per_class": [{"class": f"c{n}"} for n in range(100)], "loss": 1.0})
    assert len(shown.classes) == len(shown.matrix) == 24 and shown.scalars == {"loss": 1.0}
    assert sum(map(sum, shown.matrix)) == sum(map(sum, matrix))


def test_a_recipe_without_a_source_asks_for_one(space):
    assert "data.source is not set" in trainlane("run", "imagenet-resnet50", "--workspace", space.root, code=2).stderr


def test_kfp_is_given_no_score_that_json_cannot_hold():
    assert scores({"loss": 1.0, "f1": float("nan"), "perplexity": float("inf")}).scalars == {"loss": 1.0}
