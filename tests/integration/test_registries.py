"""Kubeflow's Model Registry, and MLflow's settings. tests/serving has a real MLflow server."""

import pytest

from tests.support import steps
from tests.support.model_registry import ModelRegistry
from trainlane import client, host
from trainlane.publishing import model_registry
from trainlane.workspace import Workspace

SMALL = ["model.name=mnist-cnn", "train.max_steps=2"]
GATE = ["gate.metric=loss", "gate.no_worse=false"]


@pytest.fixture
def registry(request, monkeypatch):
    with ModelRegistry(getattr(request, "param", "v1")) as server:
        monkeypatch.setenv(model_registry.TOKEN_VARIABLE, server.token)
        yield server


@pytest.fixture
def given(digits, registry):
    return [f"data.source={digits}", *SMALL, *GATE, f"registry.url={registry.url}/"]


def values(thing):
    return {name: one.get("string_value", one.get("double_value")) for name, one in thing["customProperties"].items()}


@pytest.mark.parametrize("registry", ["v1", "v1alpha3"], indirect=True)
def test_each_version_is_registered_once_and_a_rollback_shows(space, registry, given):
    first = steps.run(space, "first", *given).result
    steps.run(space, "second", *given, "train.seed=1")
    (model,), versions = registry.all("registered_model"), registry.all("model_version")
    assert (model["name"], values(model)) == ("quickstart", {"current_version": "v0002"})
    facts = {"run": "first", "data_digest": first.dataset.digest, "loss": first.evaluation["loss"]}
    assert [version["name"] for version in versions] == ["v0001", "v0002"] and values(
        versions[0]
    ).items() >= facts.items()
    assert registry.all("model_artifact")[1]["uri"] == (space.models / "quickstart/v0002").as_uri()

    model["customProperties"]["owner"] = {"metadataType": "MetadataStringValue", "string_value": "vision"}
    client.rollback("quickstart", workspace=space.root)
    writes = registry.writes
    steps.run(space, "second", *given, "train.seed=1")
    assert values(model) == {"current_version": "v0001", "owner": "vision"} and registry.writes == writes


def test_a_registration_that_is_cut_short_anywhere_is_completed_by_repeating_the_run(space, registry, given):
    for registry.loses_reply_to in (1, 2, 3, 4):
        ran = steps.run(space, "run", *given, code=1)
        assert "quickstart v0001 is published, but it is not registered" in ran.said("error")
    assert steps.run(space, "run", *given).result.status == "succeeded"
    assert (len(registry.things), registry.writes, len(client.models(workspace=space.root))) == (3, 4, 1)


def test_faults_of_the_registry_are_named(space, tmp_path, registry, given, monkeypatch, web):
    steps.run(space, "first", *given)
    other = steps.run(Workspace.at(tmp_path / "other"), "first", *given, "train.seed=1", code=2)
    assert "The registry's quickstart v0001 is another model" in other.said("error")
    assert "is no Model Registry" in steps.run(space, "first", *given, f"registry.url={web.url}", code=2).said("error")
    steps.run(space, "second", *given, "train.seed=1")
    monkeypatch.delenv(model_registry.TOKEN_VARIABLE)
    with pytest.raises(client.InputError, match=r"(?s)is now v0001.*REGISTRY_TOKEN.*rollback quickstart v0001"):
        client.rollback("quickstart", workspace=space.root)
    assert "is not registered" in steps.run(space, "second", *given[:-1], "train.seed=1").said("warning")


@pytest.mark.parametrize(("url", "token"), [("https://r.team.svc:8443", "own"), ("https://r.svc.example", "")])
def test_a_pods_token_stays_in_its_cluster(url, token, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("own")
    monkeypatch.setattr(model_registry.rest, "SERVICE_ACCOUNT", tmp_path)
    assert model_registry._token(url) == token


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("registry.url=http://127.0.0.1:1", "Add gate.metric=accuracy"),
        ("mlflow.register=true", "Add gate.metric=accuracy"),
        ("mlflow.experiment=birds", "No MLflow server is known"),
        ("mlflow.uri=./mlruns", "should start with http"),
        ("mlflow.uri=http://me:hunter22@127.0.0.1:1", "looks like a credential"),
    ],
)
def test_what_can_never_work_is_refused_before_training(space, setting, said):
    assert said in steps.run(space, "run", setting, code=2).said("error")


def test_a_tracker_that_is_away_costs_a_warning(space, digits):
    away = f"mlflow.uri=http://127.0.0.1:{host.free_port()}"
    ran = steps.run(space, "run", f"data.source={digits}", *SMALL, *GATE, away, "mlflow.register=true")
    assert ran.result.gate.published and "does not yet have this run and its model (Connection refused)" in ran.said(
        "warning"
    )
