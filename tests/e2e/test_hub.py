"""Models and data from the hub, through its real client, and the `lora` recipe from end to end."""

import json
import re
import shlex
import shutil
import time
from unittest import mock

import huggingface_hub.constants
import pytest
from huggingface_hub.utils import _http

from tests.support import samples, tiny_models
from tests.support.command import ROOT, result, trainlane
from tests.support.hub import Hub
from tests.support.tuning import trained_logits, tuned
from trainlane.data.sources import fetch
from trainlane.data.sources import hub as client
from trainlane.errors import InputError, TrainlaneError
from trainlane.settings import load
from trainlane.stages.download import fetch_all
from trainlane.stages.locate import locate
from trainlane.tasks.causal_lm import preparation as language_model
from trainlane.tasks.image_classification import preparation as image_model

NAME = "HuggingFaceTB/SmolLM2-135M"
NEEDED = {
    "config.json": b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 512}',
    "tokenizer.json": b"{}",
    "model.safetensors": b"weights",
}
SPARE = dict.fromkeys(["pytorch_model.bin", "original/tokenizer.model", "onnx/model.onnx", "modeling.py"], b"spare")
PAGE = (ROOT / "docs/fine-tuning.md").read_text()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(_http, "time", mock.Mock(wraps=time, sleep=lambda _: None))  # the client's own pauses
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(client, "_PAUSES", (0,))
        hub.first = hub.push(NAME, NEEDED | SPARE)
        yield hub


@pytest.fixture
def get(space):
    def get(*overrides):
        settings = language_model.check_model(
            language_model.locate(load("lora", overrides), space, [space.root]), space
        )
        return settings.model.revision, language_model.download_model(settings, space)

    return get


def test_only_the_needed_files_are_fetched_and_only_once(hub, get):
    revision, source = get()
    assert revision == source.digest == hub.first and set(hub.sent) == set(NEEDED)
    hub.status = 503
    assert get()[1].path == source.path
    hub.status = 0
    assert (get("model.trust_remote_code=true")[1].path / "modeling.py").exists()


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_download_that_has_lost_a_file_is_fetched_again(hub, get, space, is_listed):
    (file := get()[1].path / "tokenizer.json").unlink()
    if not is_listed:
        shutil.rmtree(space.downloads / ".listings", ignore_errors=True)
    assert get()[1].transferred and file.exists()
    shutil.rmtree(space.downloads / ".listings", ignore_errors=True)
    hub.status = 503
    assert not get()[1].transferred


def test_the_revision_moves_only_when_a_branch_is_named(hub, get):
    get()
    newer = hub.push(NAME, NEEDED | {"model.safetensors": b"newer"})
    assert get()[0] == get(f"model.revision={hub.first}")[0] == hub.first
    revision, source = get("model.revision=main")
    assert revision == newer and (source.path / "model.safetensors").read_bytes() == b"newer"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=nobody/nothing", "nobody/nothing is not found"),
        ("model.revision=v9", "has no revision 'v9'"),
        ("data.max_seq_length=513", "data.max_seq_length is 513, but the context of .* is 512"),
        ("model.name=./absent", "does not exist"),
        ("data.format=idx", "a format of images"),
    ],
)
def test_planning_refuses_before_any_weights_are_fetched(hub, get, override, message):
    with pytest.raises(InputError, match=message):
        get(override)
    assert "model.safetensors" not in hub.sent


def test_a_gated_model_needs_a_token(hub, get, monkeypatch):
    hub.gated[NAME] = "made-up"
    with pytest.raises(InputError, match=r"is gated.*HF_TOKEN"):
        get()
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert get()[1].transferred


def test_an_outage_or_damaged_weights_leave_nothing_in_the_way(hub, get):
    hub.status = 503
    with pytest.raises(TrainlaneError, match=r"cannot be reached .*HTTP 503"):
        get()
    hub.status, hub.garbled = 0, {"model.safetensors"}
    with pytest.raises(TrainlaneError, match="arrived damaged"):
        get()
    hub.garbled = set()
    assert (get()[1].path / "model.safetensors").read_bytes() == b"weights"


def test_a_listing_that_never_comes_is_not_waited_for(hub, get, monkeypatch):
    monkeypatch.setattr(client, "_SILENT_SECONDS", 0.2)
    hub.may_list.clear()
    with pytest.raises(TrainlaneError, match=r"cannot be reached .*Timeout"):
        get()


def test_a_datasets_folder_or_file_is_fetched_again_only_when_it_changes(hub, space):
    files = {"main/train.jsonl": b"a", "main/test.jsonl": b"b", "other/train.jsonl": b"c"}
    commit, address = hub.push("some/data", files), "hf://datasets/some/data"
    first = fetch(f"{address}/main", space)
    assert sorted(hub.sent) == ["main/test.jsonl", "main/train.jsonl"]
    assert not fetch(f"{address}/main", space).transferred
    hub.push("some/data", files | {"main/train.jsonl": b"new"})
    assert fetch(f"{address}/main", space).digest != first.digest
    assert fetch(f"{address}@{commit}/main/train.jsonl", space).path.read_bytes() == b"a"
    with pytest.raises(InputError, match="has no file or folder 'absent'"):
        fetch(f"{address}/absent", space)
    hub.status = 503
    assert (fetch(f"{address}/main", space).path / "train.jsonl").read_bytes() == b"new"


def test_an_image_models_weights_come_by_its_name_on_the_hub(hub, space):
    def weights(address):
        return image_model.download_model(load("photos", [f"model.weights={address}"]), space).path.read_bytes()

    first = hub.push("some/resnet", {"model.safetensors": b"first", "pytorch_model.bin": b"spare", "README.md": b""})
    assert weights("hf://some/resnet") == b"first" and hub.sent == ["model.safetensors"]
    hub.push("some/resnet", {"pytorch_model.bin": b"second"})
    assert weights("hf://some/resnet") == weights(f"hf://some/resnet@{first}") == b"first"
    assert weights("hf://some/resnet@main") == b"second"
    with pytest.raises(InputError, match="The model nobody/nothing is not found"):
        weights("hf://nobody/nothing")


def test_an_image_models_configuration_comes_with_its_weights(hub, space):
    hub.push("some/resnet", {"model.safetensors": b"weights", "config.json": b"{}"})
    source = image_model.download_model(load("photos", ["model.weights=hf://some/resnet"]), space)
    assert source.path.with_name("config.json").read_bytes() == b"{}"


def test_offline_a_model_comes_from_the_clients_cache(hub, get, monkeypatch):
    commit = hub.push(NAME, NEEDED | {"generation_config.json": b"{}"})
    for name in NEEDED:
        huggingface_hub.hf_hub_download(NAME, name, endpoint=hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    revision, source = get()
    assert revision == commit and (source.path / "model.safetensors").read_bytes() == b"weights"
    assert not get()[1].transferred
    with pytest.raises(TrainlaneError, match="cannot be reached"):
        get("model.name=some/other")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert (get()[1].path / "generation_config.json").exists()  # what the cache lacked is not missing for good


def test_a_script_with_its_own_files_gets_the_model_that_is_named(hub, space, tmp_path):
    def base_model(name):
        recipe = "{data: {kind: files}, train: {script: -m json.tool}}"
        settings = locate(load(recipe, [f"model.name={name}"]), space, [tmp_path])
        found = fetch_all(locate(settings, space, [space.root]), space).base_model
        return found and {path.name for path in (space.root / found).glob("[!.]*")}

    assert base_model(NAME) == {*NEEDED, "original", "modeling.py"}
    samples.write(tmp_path / "models/mine", NEEDED)
    assert base_model("models/mine") == set(NEEDED)
    assert base_model("resnet18") == base_model("nobody/nothing") == ""


def test_the_manuals_first_commands(hub, tmp_path, space):
    model = tiny_models.make(tmp_path / "tiny", max_position_embeddings=512)
    commit = hub.push(NAME, {path.name: path.read_bytes() for path in model.iterdir()})
    (tmp_path / "faq.csv").write_text("Question;Answer\n" + "".join(f"Who is {n}?;Agent {n:03}\n" for n in range(20)))
    run, predict = (shlex.split(line)[1:] for line in re.findall("^trainlane .*", PAGE, re.MULTILINE)[:2])
    shown = trainlane(*run, cwd=tmp_path)
    assert re.search(r"Who is \d+\?\\n\[\[Agent 0\d\d<\|end\|>\]\]", shown.stdout + shown.stderr)
    folder = space.run("faq")
    evaluation = result(folder)["evaluation"]
    assert evaluation["perplexity"] < evaluation["base_perplexity"] and len(evaluation["generations"]) == 3
    adapter = json.loads((folder.model / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commit)
    hub.status = 503
    assert trainlane(*predict, cwd=tmp_path).stdout.strip()
    answer = trainlane(*predict, "--max-tokens=2", cwd=tmp_path)
    assert answer.stdout.strip() and "cut, at --max-tokens=2" in answer.stderr


def test_the_manuals_other_commands_and_recipes_are_valid():
    pages = PAGE + (ROOT / "docs/text-data.md").read_text()
    commands = [shlex.split(line)[2:] for line in re.findall("^trainlane (?:run|prepare) .*", pages, re.MULTILINE)]
    recipes = re.findall("```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert len(commands) > 2 and recipes
    for recipe, *rest in [*commands, *([recipe] for recipe in recipes)]:
        assert load(recipe, [word for word in rest if "=" in word]).task == "causal-lm"


def test_an_adapter_is_continued_from_the_hub(hub, space, tmp_path):
    base, rows = tiny_models.make(tmp_path / "base"), tiny_models.counting(tmp_path / "rows", 12)
    first = tuned(space, base, rows, "train.max_steps=2", name="first")
    hub.push("team/adapter", samples.files_of(first.run.model))
    still = ["train.max_steps=1", "train.learning_rate=1e-12"]
    second = tuned(space, base, rows, "model.adapter=hf://team/adapter", *still, name="second")
    assert trained_logits(second).allclose(trained_logits(first), atol=1e-5) and "tokenizer.json" not in hub.sent
