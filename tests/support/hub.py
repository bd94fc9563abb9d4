"""A loopback fake for the Hugging Face Hub, with the three requests that its client makes of it."""

import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote

_REQUEST = re.compile(
    r"(?:/api)?(?:/models|/datasets)?/(?P<name>[^/]+/[^/?]+)"
    r"(?:/(?P<verb>revision|tree|resolve)/(?P<revision>[^/?]+)/?(?P<path>[^?]*))?(?:\?.*)?"
)


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"lfs": large} if path.endswith(".safetensors") else entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, asked = self.server, _REQUEST.fullmatch(self.path)
        if hub.status or not asked:
            return self._send(hub.status or 404)
        if hub.limited:
            hub.limited -= 1
            return self._send(429, RateLimit='"api";r=0;t=280')
        name, path = asked["name"], unquote(asked["path"] or "")
        if name not in hub.heads:
            return self._send(401, X_Error_Code="RepoNotFound")
        commit = hub.heads[name] if asked["revision"] in (None, "main") else asked["revision"]
        if commit not in hub.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if asked["verb"] == "tree":
            hub.may_list.wait()
            below = {file: file.removeprefix(path and f"{path}/") for file in files if file.startswith(path)}
            listed = [file for file, rest in below.items() if "recursive=true" in self.path.lower() or "/" not in rest]
            if not below:
                return self._send(404, X_Error_Code="EntryNotFound")
            return self._send(200, json.dumps([_entry(file, files[file]) for file in listed]).encode())
        if asked["verb"] != "resolve":
            return self._send(200, json.dumps({"id": name, "sha": commit}).encode())
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[name]}":
            return self._send(401, X_Error_Code="GatedRepo")  # as on the hub, only the files are withheld
        if self.command == "GET":
            hub.sent.append(path)
        content = files[path][::-1] if path in hub.garbled else files[path]
        return self._send(200, content, X_Repo_Commit=commit, ETag=hashlib.sha1(files[path]).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.gated, self.sent, self.garbled, self.status = {}, {}, {}, [], set(), 0
        self.limited = 0  # the number of requests to refuse
        self.may_list = threading.Event()
        self.may_list.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, name, files):
        """Make these files the repository's newest commit."""
        commit = self.heads[name] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def __exit__(self, *_):
        self.may_list.set()
        self.shutdown()
        self.server_close()
