"""Recipes, overrides and manifests that stand for far more than their size."""

import json

import pytest
import yaml

from tests.support.capped import capped
from trainlane.compat import manifest
from trainlane.errors import InputError
from trainlane.settings import load, text


def aliases(count, length, use="*a"):
    return f"[&a {'a' * length}{f', {use}' * count}]"


def job(container, **pod):
    template = {"spec": {"containers": [{"name": "pytorch", **container}], **pod}}
    return json.dumps({"kind": "PyTorchJob", "spec": {"pytorchReplicaSpecs": {"Worker": {"template": template}}}})


@pytest.mark.parametrize("use", ["*a", "{*a : 1}"], ids=["values", "keys"])
def test_aliases_of_a_long_string_are_refused_in_a_recipe(tmp_path, use):
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"task: causal-lm\ndata: {{classes: {aliases(2000, 500_000, use)}}}"
    )
    with pytest.raises(InputError, match=r"recipe.yaml, line 2: aliases .* 1,048,576 characters.* Use fewer"):
        capped(load, str(recipe), megabytes=300)


def test_an_override_may_grow_only_in_step_with_its_length():
    assert text.parse_override(f"data.classes={aliases(3, 100)}")[1] == ["a" * 100] * 4
    with pytest.raises(InputError, match=r"The value of data.classes, line 1: aliases"):
        text.parse_override(f"data.classes={aliases(500, 1000)}")
    with pytest.raises(InputError, match=r"The value of data.source is larger than 1 MiB"):
        text.parse_override("data.source=" + "a" * text.MAX_BYTES)


def test_too_many_values_are_refused_before_the_rest_is_parsed(monkeypatch):
    monkeypatch.setattr(text, "MAX_VALUES", 100)
    with pytest.raises(InputError, match="over 100 values"):
        text.parse_yaml("[" + "1,\n" * 1000 + "}", "The recipe")


def test_merge_keys_mean_what_they_do_in_yaml():
    source = "a: &a {x: a, y: a}\nb: &b {y: b, z: b}\nc: {<<: [*a, *b], x: c}"
    assert text.parse_yaml(source, "The recipe") == yaml.safe_load(source)


DOUBLING = [{"name": "V0", "value": "a"}] + [{"name": f"V{n + 1}", "value": f"$(V{n})$(V{n})"} for n in range(40)]
MANIFESTS = {
    "aliases": (f"kind: PyTorchJob\nstatus: {aliases(2000, 500_000)}", "line 2: aliases"),
    "documents": (f"---\n{aliases(500, 1000)}\n" * 300, "aliases"),
    "size": (job({}) + "\n---\n#" + "a" * (1 << 20), "larger than 1 MiB. Put the PyTorchJob"),
    "variables": (job({"env": DOUBLING}), r"with \$\(V19\), references .* 1,048,576 characters"),
    "shell variables": (job({"command": ["sh", "-c", "A=a\n" + "A=$A$A\n" * 40]}), r"with \$A, references"),
    "script": (job({"command": ["sh", "-c", "a" * 200_000]}), "script has over 131,072 characters"),
    "volumes": (
        job(
            {"volumeMounts": [{"name": "v", "mountPath": f"/{n}"} for n in range(20)]},
            volumes=[{"name": "v", "hostPath": {"path": "a" * 100_000}}],
        ),
        "with the volume v, references",
    ),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_that_multiplies_itself_is_refused(tmp_path, name):
    content, message = MANIFESTS[name]
    (path := tmp_path / "job.yaml").write_text(content)
    with pytest.raises(InputError, match=f"job.yaml.*{message}"):
        capped(manifest.convert, path, megabytes=300)
