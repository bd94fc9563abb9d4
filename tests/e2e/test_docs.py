"""Runs the commands and recipes that the README and the manual show, page by page, in this process.

Runs are cut down to a few samples and go through `tests.support.steps`. A run that needs a cluster is rendered instead.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from tests.support import samples, steps, tiny_models
from tests.support.command import ROOT
from trainlane import client
from trainlane.cli.main import app
from trainlane.client import here
from trainlane.settings import load, shipped_recipes
from trainlane.workspace import Workspace
from trainlane.workspace.layout import VARIABLE

PAGES = {path.name: path for path in (*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")))}
# Tests of their own run these pages' examples, which need real nodes or special files. Here they are only parsed.
RUN_ELSEWHERE = {
    "fine-tuning.md": "test_hub",
    "text-data.md": "test_hub",
    "preferences.md": "test_dpo",
    "data.md": "test_image_tars",
    "evaluation.md": "test_evaluate",
    "own-code.md": "test_own_code",
    "migrating.md": "test_drop_in",
    "laptop.md": "test_laptop",
    "serving.md": "test_kserve",
    "tracking.md": "test_mlflow",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(re.split(r" [|>] ", line)[0], comments=True) for line in lines)
    return [command for command in words if command[:1] in (["trainlane"], ["kfp"])]


def parse(arguments):
    command, context = typer.main.get_command(app), None
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command.make_context("trainlane", arguments, parent=context).params


def invoke(*arguments):
    assert not app(list(arguments), standalone_mode=False), arguments


def small_run(arguments, variables, log):
    recipe = yaml.safe_load(arguments["recipe"])
    is_text = recipe.get("task") == "causal-lm"
    smaller = ["model.name=tiny", "data.max_seq_length=64", "train.max_steps=1"] if is_text else []
    if str(recipe.get("model", {}).get("weights")).startswith("hf://"):
        smaller += ["model.weights=", "data.image_size=32"]  # test_hub fetches such weights
    if "/" in recipe.get("model", {}).get("name", "") and not is_text:  # test_backbones has such models
        smaller += ["model.name=resnet8", "model.freeze=false", "data.image_size=32"]
    smaller += ["mlflow.uri=", "mlflow.register="]  # test_mlflow has a server
    smaller += ["data.max_samples=20", "data.max_eval_samples=20", "train.save_epochs=0"]
    if not {"export", "early_stopping_patience"} & recipe.get("train", {}).keys():
        smaller += ["train.eval_epochs=0"]
    steps.run(Workspace.at(variables[VARIABLE]), arguments["name"], *smaller, recipe=arguments["recipe"])


def prepare(page):
    """What the page takes for granted."""
    samples.class_folders(Path("photos"), {"cat": 4, "dog": 4}, (32, 32), "jpg")
    turns = [zip(("user", "assistant"), (f"Is {n} even?", str(n % 2 == 0)), strict=True) for n in range(30)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    tiny_models.write_rows(Path("chats.jsonl"), chats)
    Path("pipelines").symlink_to(ROOT / "pipelines")
    Path("trainlane.sif").touch()
    shutil.copy(shipped_recipes()["quickstart"], "RECIPE")
    if any("lora" in command for command in commands(page)):
        tiny_models.make(Path("workspace/tiny"), chat_template=tiny_models.CHAT_TEMPLATE)
    if page == "report.md":
        for name in ("tcp", "roce"):
            client.run("quickstart", name=name)
    if page == "publishing.md":
        Path("fashion.yaml").write_text(blocks(page, "yaml")[0])
        for _ in range(2):
            client.run("fashion.yaml", ["gate.min=0"])


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands(page, tmp_path, monkeypatch, kfp_server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", kfp_server.url)
    monkeypatch.setattr(here, "drive", small_run)
    prepare(page)
    Path("DIR/class").mkdir(parents=True)
    for program, *arguments in commands(page):
        if program == "kfp":
            given = [kfp_server.url if word == "URL" else word for word in arguments]
            subprocess.run([Path(sys.executable).parent / "kfp", *given], check=True, capture_output=True)
            continue
        options = parse(list(arguments))
        if page in RUN_ELSEWHERE:
            assert list((ROOT / "tests").rglob(f"{RUN_ELSEWHERE[page]}.py"))
        elif arguments[0] == "verify":  # test_kserve has a server
            assert (Path("workspace/models") / options["model"]).exists()
        elif arguments[0] == "doctor" and not options["here"]:
            invoke("render", options["recipe"])
        elif arguments[0] == "run" and load(options["recipe"], options["overrides"] or ()).cluster.launcher != "auto":
            invoke("render", *arguments[1:])
        else:
            invoke(*arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_recipes(page, tmp_path):
    for recipe in blocks(page, "yaml"):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert yaml.safe_load(client.render(tmp_path / "recipe.yaml"))["kind"] == "PyTorchJob"


def test_the_api_reference_is_current():
    assert PAGES["api.md"].read_text() == runpy.run_path(ROOT / "docs/api.py")["page"](), "run `make docs`"


def test_the_readmes_python(kfp_server, monkeypatch):
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", kfp_server.url)
    exec(blocks("README.md", "python")[0], {})
    assert "nodes: 4" in json.dumps(kfp_server.only("runs")["runtime_config"])


def test_the_pipeline_of_ones_own_compiles(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("components.md", "python")[0])
    assert len(runpy.run_path(f"{tmp_path}/mine.py")["retrain"].pipeline_spec.root.dag.tasks) == 3


@pytest.mark.parametrize("page", PAGES)
def test_links_and_settings_exist(page):
    text = PAGES[page].read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    known = {entry.key for entry in load("quickstart").entries()}
    named = re.findall(
        r"`((?:data|model|lora|train|cluster|slurm|network|monitor|gate|export|registry)\.[a-z_0-9]+)[`=]", text
    )
    assert {
        key for key in named if not key.endswith((".py", ".csv", ".yaml", ".safetensors", ".jsonl", ".txt"))
    } <= known
