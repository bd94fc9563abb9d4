"""A loopback fake for Kubeflow's Model Registry, after the source of its server.

With TRAINLANE_REGISTRY_SPECS, each request and each of its own replies must also pass the real OpenAPI document.
"""

import functools
import http.server
import json
import os
import re
import threading
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import jsonschema
import yaml

_COMMON = {"name", "description", "customProperties"}
_SOURCE = {f"modelSource{name}" for name in ("Kind", "Class", "Group", "Id", "Name")}
_CREATED = {  # the path, the kind, and the fields that it may have
    r"registered_models()": ("registered_model", _COMMON),
    r"registered_models/(\d+)/versions": ("model_version", {*_COMMON, "registeredModelId"}),
    r"model_versions/(\d+)/artifacts": (
        "model_artifact",
        {*_COMMON, *_SOURCE, "artifactType", "uri", "modelFormatName", "state"},
    ),
}


@functools.cache
def _spec(version):
    folder = os.environ.get("TRAINLANE_REGISTRY_SPECS")
    return yaml.load(Path(folder, f"{version}.yaml").read_text(), yaml.CSafeLoader) if folder else None


def _followed(spec, item):
    return functools.reduce(dict.get, item["$ref"].split("/")[1:], spec) if "$ref" in item else item


def _validate(spec, content, value):
    schema = _followed(spec, content["content"]["application/json"]["schema"])
    if choice := schema.get("discriminator"):
        schema = {"$ref": choice["mapping"][value[choice["propertyName"]]]}
    jsonschema.Draft4Validator(schema | {"components": spec["components"]}).validate(value)


def _hold_to(spec, method, path, query, body, code, reply):
    (item,) = (
        item for name, item in spec["paths"].items() if re.fullmatch(re.sub(r"\{\w+\}", r"[1-9]\\d*", name), path)
    )
    operation = item[method.lower()]
    parameters = [_followed(spec, one) for one in (*item.get("parameters", []), *operation.get("parameters", []))]
    assert query.keys() <= {one["name"] for one in parameters if one["in"] == "query"}
    if body is not None:
        _validate(spec, operation["requestBody"], body)
    _validate(spec, _followed(spec, operation["responses"][str(code)]), reply)


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        server, address = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        query, path = (
            dict(parse_qsl(address.query)),
            address.path.removeprefix(f"/api/model_registry/{server.version}/"),
        )
        if self.headers["Authorization"] != f"Bearer {server.token}":
            code, reply = _error(401)
        elif path == address.path:
            code, reply = _error(404)
        else:
            code, reply = server.serve(self.command, path, query, body)
            if spec := _spec(server.version):
                _hold_to(spec, self.command, address.path, query, body, code, reply)
            server.writes += self.command != "GET"
            if self.command != "GET" and server.writes == server.loses_reply_to:
                return
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass


def _error(code):
    return code, {"code": http.HTTPStatus(code).phrase, "message": "no"}


class ModelRegistry(http.server.ThreadingHTTPServer):
    token = "registry-token"

    def __init__(self, version):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.version = f"http://127.0.0.1:{self.server_port}", version
        self.things, self.writes, self.loses_reply_to = {}, 0, 0  # by their kind, their parent's id and their name
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def all(self, kind):
        return [thing for key, thing in self.things.items() if key[0] == kind]

    def serve(self, method, path, query, body):
        if method == "GET" and path == "registered_models":
            return 200, {"items": [], "size": 0, "pageSize": 1, "nextPageToken": ""}
        if method == "GET":
            found = self.things.get((path, query.get("parentResourceId", ""), query["name"]))
            return (200, found) if found else _error(404)
        if method == "PATCH":
            (model,) = (one for one in self.all("registered_model") if path == f"registered_models/{one['id']}")
            model.update(body)
            return 200, model
        ((parent, (kind, fields)),) = [
            (m[1], made) for name, made in _CREATED.items() if (m := re.fullmatch(name, path))
        ]
        if body.keys() - fields or body.get("registeredModelId", parent) != parent:
            return _error(400)
        if (key := (kind, parent, body["name"])) in self.things:
            return _error(409)
        self.things[key] = body | {"id": str(len(self.things) + 1)}
        return 201, self.things[key]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
