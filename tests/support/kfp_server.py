"""A fake for the KFP API server, on loopback. It checks and keeps what it is sent, and runs nothing."""

import email
import http.server
import json
import ssl
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

import yaml

_TYPES = {"STRING": str, "NUMBER_INTEGER": int, "NUMBER_DOUBLE": int | float}
_IDS = {"experiments": "experiment_id", "runs": "run_id", "recurringruns": "recurring_run_id"}


class _Refusal(Exception):
    pass


def _check_parameters(body):
    """The real server refuses unknown names and wrong types."""
    known = body["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
    for name, value in body["runtime_config"].get("parameters", {}).items():
        if name not in known or not isinstance(value, _TYPES[known[name]["parameterType"]]):
            raise _Refusal(400, f"parameter {name} is unknown, or has the wrong type")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, address = self.server, urlsplit(self.path)
        body = self._body()
        site.tokens_seen.append(self.headers.get("Authorization"))
        try:
            if site.token and self.headers.get("Authorization") != f"Bearer {site.token}":
                raise _Refusal(403, "Forbidden")
            query = {key: values[0] for key, values in parse_qs(address.query).items()}
            status, answer = 200, site.answer(self.command, address.path.removeprefix("/apis/v2beta1/"), query, body)
        except _Refusal as refusal:
            status, answer = refusal.args[0], {"message": refusal.args[1]}
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _body(self):
        content, kind = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers["Content-Type"] or ""
        if not kind.startswith("multipart/"):
            return json.loads(content or "{}")
        (file,) = email.message_from_bytes(f"Content-Type: {kind}\n\n".encode() + content).get_payload()
        return dict(
            zip(("pipeline_spec", "platform_spec"), yaml.safe_load_all(file.get_payload(decode=True)), strict=True)
        )

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class KfpServer(http.server.ThreadingHTTPServer):
    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.token, self.tokens_seen = "", []
        self.kept = {kind: {} for kind in _IDS}
        self.course = [
            "PENDING",
            "RUNNING",
            "SUCCEEDED",
        ]  # what a run is when asked for: or a whole reply, or an HTTP error
        self.after_retry, self.retried = [], 0
        self.pipelines, self.logs, self.nodes = {}, {}, {}  # the last are those of Argo's workflow
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def only(self, kind):
        (item,) = self.kept[kind].values()
        return item

    def answer(self, method, path, query, body):
        if path.startswith("/apis/v1"):
            return self._older(path)
        if path.startswith("pipelines/"):
            return self._pipeline(path, query, body)
        path, _, action = path.partition(":")
        kind, _, key = path.partition("/")
        if kind == "healthz":
            return {"multi_user": False}
        items = self.kept[kind]
        if not key:
            return self._create(kind, body) if method == "POST" else self._list(kind, query)
        if key not in items:
            raise _Refusal(404, f"{key} not found")
        if method == "DELETE":
            del items[key]
        elif action == "retry":
            self.course, self.retried = list(self.after_retry), self.retried + 1
            return {}
        elif action:
            items[key]["status"] = f"{action.upper()}D"
        return self._advance(items[key]) if kind == "runs" else items.get(key, {})

    def _older(self, path):
        if path.startswith("/apis/v1beta1/runs/"):
            return {"pipeline_runtime": {"workflow_manifest": json.dumps({"status": {"nodes": self.nodes}})}}
        if (node := path.split("/")[-2]) not in self.logs:
            raise _Refusal(500, "Failed to read logs")
        return self.logs[node]

    def _pipeline(self, path, query, body):
        if path != "pipelines/upload":
            return {"pipeline_versions": [{"pipeline_version_id": f"of-{path.split('/')[1]}"}]}
        if query["name"] in self.pipelines:
            raise _Refusal(409, "The name already exists")
        self.pipelines[query["name"]] = body
        return {"pipeline_id": query["name"]}

    def _create(self, kind, body):
        if reference := body.get("pipeline_version_reference"):
            assert reference["pipeline_version_id"] == f"of-{reference['pipeline_id']}"
            body["pipeline_spec"] = self.pipelines[reference["pipeline_id"]]
        if kind != "experiments":
            _check_parameters(body)
        key = str(uuid.uuid4())
        body |= {_IDS[kind]: key, "created_at": "2026-01-01T00:00:00Z", "storage_state": "AVAILABLE"}
        if kind == "recurringruns":
            body["status"] = f"{body['mode']}D"
        self.kept[kind][key] = body | ({"state": "PENDING"} if kind == "runs" else {})
        return self.kept[kind][key]

    def _list(self, kind, query):
        """Two to a page, whatever was asked for."""
        wanted = [test["stringValue"] for test in json.loads(query.get("filter", "{}")).get("predicates", [])]
        items = [item for item in self.kept[kind].values() if all(item["display_name"] == name for name in wanted)]
        start = int(query.get("page_token", 0))
        page = {"recurringRuns" if kind == "recurringruns" else kind: items[start : start + 2]}
        return page | ({"next_page_token": str(start + 2)} if start + 2 < len(items) else {})

    def _advance(self, run):
        state = self.course.pop(0) if len(self.course) > 1 else self.course[0]
        if isinstance(state, int):
            raise _Refusal(state, "try later")
        if isinstance(state, dict):
            return state
        tasks = [{"display_name": name, "state": state} for name in ("train-driver", "train")]
        return run | {"state": state, "run_details": {"task_details": tasks}}

    def handle_error(self, *_):
        pass  # a client that does not trust us hangs up

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
