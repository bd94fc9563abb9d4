"""What is published is what was scored, and a model that has been damaged since is refused by name."""

import json
import shutil
import textwrap
from unittest import mock

import pytest

from tests.support import samples, steps, tiny_models
from tests.support.command import result, trainlane
from trainlane import client
from trainlane.client import predicting
from trainlane.client.cleaning import clean
from trainlane.errors import InputError
from trainlane.report import page
from trainlane.workspace import Workspace

SMALL = ["model.name=mnist-cnn", "train.max_steps=2"]
GATE = ["gate.metric=loss", "gate.tolerance=10"]
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory, digits):
    """`first` and `second` are published in turn, and `plain` has no gate."""
    space = Workspace.at(tmp_path_factory.mktemp("published"))
    for name, extra in (("first", GATE), ("second", [*GATE, "train.seed=1"]), ("plain", ["train.seed=2"])):
        steps.run(space, name, f"data.source={digits}", *SMALL, *extra)
    return space


@pytest.fixture
def moved(original, space):
    shutil.copytree(original.root, space.root, symlinks=True)
    return space


@pytest.fixture
def plain(digits):
    """The settings that repeat the run `plain`, now with a gate."""
    return [f"data.source={digits}", *SMALL, "train.seed=2", *GATE]


@pytest.fixture
def applied(monkeypatch):
    """The folder that `predict` would load, without the seconds that torch takes to start."""
    monkeypatch.setattr(predicting, "ask", lambda question, task, folder, *_: folder)
    return lambda space, name: client.predict(name, ["x"], workspace=space.root).removeprefix(f"{space.root}/")


def zero_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def cut(file):
    file.write_bytes(file.read_bytes()[:1000])


@pytest.mark.parametrize("harm", [cut, zero_half])
def test_a_runs_damaged_weights_are_exported_again_before_they_are_published(moved, original, plain, applied, harm):
    harm(moved.run("plain").model / WEIGHTS)
    samples.write(moved.run("plain").model, {"notes.txt": "mine"})
    with pytest.raises(InputError, match=f"run plain is damaged.*{WEIGHTS}"):
        applied(moved, "plain")
    ran = steps.run(moved, "plain", *plain)
    published = moved.root / ran.result.gate.published
    assert (published / WEIGHTS).read_bytes() == (original.run("plain").model / WEIGHTS).read_bytes()
    assert "exporting the model again" in ran.said("warning")
    assert (ran.run.model / "notes.txt").exists() and not (published / "notes.txt").exists()


def test_damaged_weights_without_their_checkpoint_are_refused(moved, plain):
    cut(moved.run("plain").model / WEIGHTS)
    shutil.rmtree(moved.run("plain").checkpoints)
    assert "Its last checkpoint is gone" in steps.run(moved, "plain", *plain, code=2).said("error")


@pytest.mark.parametrize("after", ["train", "evaluate"])
def test_weights_that_are_damaged_between_two_steps_are_not_published(moved, digits, after):
    ran = steps.Stepwise(moved, "new", f"data.source={digits}", *SMALL, *GATE).through(after)
    zero_half(ran.run.model / WEIGHTS)
    assert "run new is damaged" in ran.finish(2).said("error") and ran.result.status == "failed"
    assert [model.version for model in client.models(workspace=moved.root)] == ["v0001", "v0002"]


def without_digests(run):
    """As version 0.1 left it."""
    state = json.loads((run.path / ".state/run.json").read_text())
    state.pop("model_files", None)
    (run.path / ".state/run.json").write_text(json.dumps(state))
    return run


def test_a_published_run_without_digests_is_held_to_those_of_its_version(moved, digits):
    zero_half(without_digests(moved.run("second")).model / WEIGHTS)
    ran = steps.run(moved, "second", f"data.source={digits}", *SMALL, *GATE, "train.seed=1", "gate.no_worse=false")
    assert ran.result.gate.published == "models/quickstart/v0002" and "exporting" in ran.said("warning")


def test_a_users_files_outlive_continuing_and_cleaning_a_run_without_digests(moved, digits):
    mine = {"model/backup.safetensors": "mine", "checkpoints/step-000000002/converted.pt": "mine"}
    run = without_digests(moved.run("plain"))
    samples.write(run.path, mine)
    longer = [
        "train.seed=2",
        "train.max_steps=4",
        "train.keep_checkpoints=1",
        "train.save_steps=1",
        "train.eval_steps=1",
    ]
    steps.run(moved, "plain", f"data.source={digits}", *SMALL, *longer)
    assert without_digests(run).path in clean(lambda offered: True, days=0, workspace=moved.root)
    assert samples.files_of(run.path).keys() == mine.keys()
    steps.run(moved, "plain", f"data.source={digits}", *SMALL, *longer)
    assert samples.files_of(run.path).keys() > mine.keys()


def test_a_damaged_copy_of_a_published_model_is_not_trained_from(moved, plain, tmp_path):
    zero_half(shutil.copytree(moved.models / "quickstart/current", tmp_path / "copy") / WEIGHTS)
    ran = steps.run(moved, "child", *plain, f"model.weights={tmp_path}/copy/{WEIGHTS}", code=2)
    assert "fails its checksum" in ran.said("error")


def test_a_model_from_before_digests_were_kept_is_scored_again_for_the_gate(moved, plain):
    run = without_digests(moved.run("plain"))
    cut(run.model / WEIGHTS)
    assert "are damaged" in steps.run(moved, "plain", *plain, code=1).said("error")
    shutil.rmtree(run.model)
    assert steps.run(moved, "plain", *plain).result.gate.published == "models/quickstart/v0003"


def test_a_damaged_current_model_is_neither_applied_nor_beaten_nor_built_on(moved, plain, digits, applied):
    zero_half(moved.models / "quickstart/v0002" / WEIGHTS)
    for name in ("quickstart", "quickstart/v0002", moved.models / "quickstart/current"):
        with pytest.raises(InputError, match=r"quickstart v0002 cannot be used.*checksum"):
            applied(moved, name)
    assert "quickstart v0002 cannot be used" in steps.run(moved, "plain", *plain, code=2).said("error")
    start = f"model.weights=models/quickstart/current/{WEIGHTS}"
    assert "v0002 cannot be used" in steps.run(moved, "child", *plain, start, code=2).said("error")
    assert applied(moved, "quickstart/v0001") == "models/quickstart/v0001"

    steps.run(moved, "second", f"data.source={digits}", *SMALL, *GATE, "train.seed=1")
    assert applied(moved, "quickstart") == "models/quickstart/v0002"


def without_links(source, target):
    shutil.copytree(source, target, ignore=lambda folder, names: {"current"} & set(names))


@pytest.mark.parametrize("copy", [without_links, shutil.copytree], ids=["links dropped", "links followed"])
def test_a_copied_workspace_recovers_its_current_version(moved, tmp_path, plain, applied, copy):
    client.rollback("quickstart", workspace=moved.root)
    copy(moved.root, (space := Workspace(tmp_path / "copy")).root)
    assert [model.current for model in client.models(workspace=space.root)] == [True, False]
    assert applied(space, "quickstart") == "models/quickstart/v0001"
    assert steps.run(space, "plain", *plain).result.gate.compared_with == "v0001"
    assert (space.models / "quickstart/current").readlink().name == "v0003"


def test_a_current_version_that_cannot_be_recovered_is_asked_for(moved, plain):
    for name in ("current", "history.log"):
        (moved.models / "quickstart" / name).unlink()
    assert "trainlane rollback quickstart" in steps.run(moved, "plain", *plain, code=2).said("error")
    client.rollback("quickstart", "v0002", workspace=moved.root)
    assert steps.run(moved, "plain", *plain).result.gate.compared_with == "v0002"


@pytest.fixture
def script(space, tmp_path):
    """Runs one that saves in a given place, unless the file is there, and reports a given score."""
    text = """
        import json, os, sys
        if not os.path.exists(sys.argv[1]):
            open(sys.argv[1], "w").write("weights")
            os.chmod(sys.argv[1], 0o600)
        json.dump({"f1": float(sys.argv[2])}, open(os.environ["TRAINLANE_METRICS"], "w"))
    """
    main = samples.write(tmp_path / "code", {"main.py": textwrap.dedent(text)}) / "main.py"
    return lambda arguments, code=0: steps.run(
        space, "run", f"train.script={main} {arguments}", "gate.metric=f1", "gate.min=0.5", recipe="{}", code=code
    )


def test_a_script_that_saves_elsewhere_publishes_nothing(space, script):
    assert "TRAINLANE_OUTPUT" in script("model.pt 0.9", 2).said("error")
    script("$TRAINLANE_OUTPUT/model.pt 0.3", 3)
    for name in ("one", "two"):  # the weights that were rejected are still there
        assert "TRAINLANE_OUTPUT" in script(f"{name}.pt 0.9", 2).said("error")
    assert not client.models(workspace=space.root)


def test_a_scripts_models_are_compared_by_their_totals(space, script):
    (script("$TRAINLANE_OUTPUT/model.pt 0.9").run.model / "model.pt").unlink()
    verdict = script("$TRAINLANE_OUTPUT/other.pt 0.8", 3).result.gate
    assert verdict.comparison is None and "f1 0.8 is worse than v0001's 0.9. These are totals" in verdict.reason


def test_a_script_does_not_find_its_damaged_model_again(space, script):
    file = script("$TRAINLANE_OUTPUT/model.pt 0.9").run.model / "model.pt"
    assert file.stat().st_mode & 0o060 == 0o060
    file.write_text("wei")
    assert script("$TRAINLANE_OUTPUT/model.pt 0.9").result.gate.published.endswith("v0001")
    assert file.read_text() == "weights"


def test_an_adapter_for_another_base_and_a_damaged_base_are_refused(space, tmp_path, web, applied):
    base = web.put("/base.tgz", samples.tar_bytes(samples.files_of(tiny_models.make(tmp_path / "tiny"))))
    given = [f"data.source={tiny_models.counting(tmp_path / 'rows', 8)}", "data.max_seq_length=64", "train.max_steps=1"]
    given += ["gate.metric=loss", "gate.tolerance=10", "gate.name=chat"]
    first = steps.run(space, "first", *given, f"model.name={base}", "lora.merge=true", recipe="lora")
    second = steps.run(space, "second", *given, "model.name=models/chat/v0001/merged", recipe="lora", code=3)
    assert first.result.dataset.digest == second.result.dataset.digest
    assert "their base models differ" in second.result.error

    assert applied(space, "chat") == "models/chat/v0001"
    zero_half(next(space.downloads.glob(f"*/{WEIGHTS}")))
    with pytest.raises(InputError, match="base model is damaged"):
        applied(space, "chat")


def test_a_name_that_a_run_and_a_model_share_must_be_told_apart(moved, digits, applied):
    steps.run(moved, "quickstart", f"data.source={digits}", *SMALL, "gate.metric=loss", "gate.max=0", code=3)
    with pytest.raises(InputError, match="Say runs/quickstart or models/quickstart"):
        applied(moved, "quickstart")
    assert applied(moved, "runs/quickstart") == "runs/quickstart/model"
    assert applied(moved, "models/quickstart") == "models/quickstart/v0002"
    steps.run(moved, "quickstart", f"data.source={digits}", *SMALL, *GATE)
    assert applied(moved, "quickstart") == "models/quickstart/v0003"  # now they are the same model


def test_a_run_has_not_succeeded_until_its_gate_has_judged(moved, plain):
    def status():
        return next(run.status for run in client.runs(workspace=moved.root) if run.name == "plain")

    ran = steps.Stepwise(moved, "plain", *plain).through("evaluate")
    assert (result(ran.run)["status"], status()) == ("unfinished", "waiting")
    assert "Not yet judged" in client.report("plain", workspace=moved.root).text
    client.stop("plain", workspace=moved.root)
    assert status() == "stopped"
    assert (ran.finish(1).result.status, status()) == ("failed", "stopped") and ran.result.evaluation["accuracy"] >= 0
    assert steps.run(moved, "plain", *plain).result.status == status() == "succeeded"


def test_a_run_with_a_gate_builds_its_report_once(moved, plain):
    with mock.patch.object(page, "of_run", wraps=page.of_run) as of_run:
        report = steps.run(moved, "plain", *plain).run.report
    assert of_run.call_count == 1 and "The gate passed" in report.read_text()


def test_a_lost_history_does_not_let_a_rerun_undo_a_rollback(moved, digits, applied):
    (moved.models / "quickstart/history.log").write_text("")
    client.rollback("quickstart", workspace=moved.root)
    steps.run(moved, "second", f"data.source={digits}", *SMALL, *GATE, "train.seed=1")
    assert applied(moved, "quickstart") == "models/quickstart/v0001"


def test_a_rerun_after_a_rollback_says_which_version_is_current(moved, digits):
    client.rollback("quickstart", workspace=moved.root)
    truth = "models/quickstart/v0002, but v0001 is current now"
    assert truth in " ".join(str(client.report("second", workspace=moved.root)).split())
    ran = steps.run(moved, "second", f"data.source={digits}", *SMALL, *GATE, "train.seed=1")
    assert truth in ran.said("note") and ran.result.gate.current == "v0001"


@pytest.mark.parametrize("content", [b"", b"{}", b'{"version": 99}', None])
def test_one_bad_provenance_affects_only_its_version(moved, plain, applied, content):
    record = moved.models / "quickstart/v0001/provenance.json"
    record.unlink() if content is None else record.write_bytes(content)
    assert steps.run(moved, "plain", *plain).result.gate.published == "models/quickstart/v0003"
    assert [model.run for model in client.models(workspace=moved.root)] == ["", "second", "plain"]
    assert [path.name for path in clean(lambda offered: True, days=0, workspace=moved.root)] == ["second"]
    with pytest.raises(InputError, match="v0001 cannot be used"):
        applied(moved, "quickstart/v0001")


def test_a_current_version_without_its_record_can_be_rolled_back(moved):
    (moved.models / "quickstart/v0002/provenance.json").write_bytes(b"")
    assert "provenance.json is damaged" in trainlane("models", "--workspace", moved.root).stdout
    assert client.rollback("quickstart", workspace=moved.root).version == "v0001"
