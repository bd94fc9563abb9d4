import compileall
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

from packaging.requirements import Requirement

from tests.support.command import ROOT, result


def test_the_wheel_holds_everything_and_runs_the_quickstart(tmp_path, space):
    source = tmp_path / "source"
    for name in ("src", "components", "pipelines"):
        shutil.copytree(ROOT / name, source / name, True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        os.path.relpath(f"{folder}/{name}", source / "src")
        for folder, _, names in os.walk(source / "src", followlinks=True)
        for name in names
    }
    # By way of the sdist, as `build` does by default.
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(tmp_path / "site")
    assert compileall.compile_dir(tmp_path / "site", quiet=1)  # as pip does

    def python(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run([sys.executable, *arguments], env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert python("-c", "import trainlane.pipelines as p; print(p.COMPILED)").startswith(str(tmp_path / "site"))
    python("-m", "trainlane", "run", "quickstart", "--name", "first")
    recorded = result(space.run("first"))
    assert (recorded["world_size"], recorded["evaluation"]["samples"]) == (2, 1000)
    assert recorded["evaluation"]["accuracy"] >= 0.83


def test_each_dependency_has_a_tested_version_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    in_image = [need for name in ("mlflow", "onnx", "qlora", "s3", "timm") for need in extras[name]]
    needs = {need.name: need for need in map(Requirement, project["dependencies"] + in_image)}
    pinned = dict(re.findall(r"(?m)^([\w-]+)==(\S+)$", (ROOT / "constraints.txt").read_text()))
    assert pinned.keys() == needs.keys() - {"torch", "torchvision"}
    assert [name for name, version in pinned.items() if version not in needs[name].specifier] == []


def test_the_light_install_has_some_of_the_same_dependencies():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set() < set(re.findall(r"(?m)^\w.*", (ROOT / "requirements-client.txt").read_text())) < set(whole)


def test_the_command_and_the_steps_import_no_torch():
    modules = "trainlane.cli.main, trainlane.stages.train, trainlane.stages.evaluate, trainlane.node.supervisor"
    code = f"import sys, {modules}, trainlane.pipelines.train; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
