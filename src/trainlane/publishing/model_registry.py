"""Kubeflow's Model Registry, in either version of its API. Each request can be repeated."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from trainlane import rest
from trainlane.errors import InputError
from trainlane.publishing.entries import Entry

TOKEN_VARIABLE = "TRAINLANE_REGISTRY_TOKEN"

_VERSIONS = ("v1", "v1alpha3")

Object = dict[str, Any]


def _token(url: str) -> str:
    """This pod's own goes only to a Service of its cluster."""
    if TOKEN_VARIABLE not in os.environ and rest.is_in_cluster(url):
        with contextlib.suppress(OSError):
            return (rest.SERVICE_ACCOUNT / "token").read_text()
    return os.environ.get(TOKEN_VARIABLE, "")


def _properties(values: Mapping[str, str | float]) -> Object:
    return {
        name: {"metadataType": "MetadataStringValue", "string_value": value}
        if isinstance(value, str)
        else {"metadataType": "MetadataDoubleValue", "double_value": value}
        for name, value in values.items()
    }


class ModelRegistry:
    def __init__(self, url: str) -> None:
        self._service = rest.Service(re.sub(r"/api/model_registry(/.*)?$", "", url), _token(url), TOKEN_VARIABLE, 30)
        for version in _VERSIONS:
            self._root = f"/api/model_registry/{version}"
            if self._service.find(f"{self._root}/registered_models", pageSize="1") is not None:
                return
        raise InputError(f"{url} is no Model Registry, as it has no {self._root}. Correct registry.url.")

    def _ensure(self, kind: str, path: str, body: Object, parent: str = "") -> Object:
        query = {"name": body["name"]} | ({"parentResourceId": parent} if parent else {})
        if (found := self._service.find(f"{self._root}/{kind}", **query)) is None:
            try:
                found = self._service.call("POST", f"{self._root}/{path}", body)
            except rest.Refused as refusal:
                if refusal.status != 409:  # another run was quicker
                    raise
                found = self._service.call("GET", f"{self._root}/{kind}", **query)
        return dict(found)

    def register(self, entry: Entry, current: str, source: Mapping[str, str]) -> None:
        """`source` has the artifact's fields that link it to its pipeline run."""
        with rest.understood(self._service.url, "a Model Registry"):
            model = self._ensure("registered_model", "registered_models", {"name": entry.name})
            properties = _properties({**entry.metrics, **entry.facts})
            body = {"name": entry.version, "registeredModelId": model["id"], "description": entry.description}
            path = f"registered_models/{model['id']}"
            version = self._ensure(
                "model_version", f"{path}/versions", body | {"customProperties": properties}, model["id"]
            )
            if (version.get("customProperties") or {}).get("model_digest", {}).get("string_value") != entry.digest:
                raise InputError(
                    f"The registry's {entry.name} {entry.version} is another model. Choose another gate.name."
                )
            artifact = {
                "artifactType": "model-artifact",
                "name": entry.version,
                "uri": f"{entry.uri or entry.folder.as_uri()}/{entry.subfolder}".rstrip("/"),
                "modelFormatName": entry.format,
                "state": "LIVE",
                **source,
            }
            self._ensure("model_artifact", f"model_versions/{version['id']}/artifacts", artifact, version["id"])
            before = model.get("customProperties") or {}  # a change replaces them all
            if (after := before | _properties({"current_version": current})) != before:
                self._service.call("PATCH", f"{self._root}/{path}", {"customProperties": after})
