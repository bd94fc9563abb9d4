"""A fake for Kueue's webhook: it suspends new jobs that name a queue. Admitting them is up to the test."""

import base64
import contextlib
import http.server
import json
import ssl
import threading

from tests.cluster.api import path_of, state

VERSION, KIND = "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"
_FIELDS = {"PyTorchJob": "/spec/runPolicy/suspend", "TrainJob": "/spec/suspend"}
_QUEUED = {"matchExpressions": [{"key": "kueue.x-k8s.io/queue-name", "operator": "Exists"}]}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        patch = json.dumps([{"op": "add", "path": _FIELDS[request["kind"]["kind"]], "value": True}]).encode()
        response = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
        content = json.dumps(review | {"response": response | {"uid": request["uid"]}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def managing(project, plural):
    """One kind of job, in this project alone."""
    pki, context = state() / "pki", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "server.crt", pki / "server.key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        authority = base64.b64encode((pki / "ca.crt").read_bytes()).decode()
        hook = {
            "name": "jobs.kueue.test",
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": authority},
            "rules": [{"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [plural]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": project.name}},
            "objectSelector": _QUEUED,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        metadata = {"name": project.name}
        project.api.create({"apiVersion": VERSION, "kind": KIND, "metadata": metadata, "webhooks": [hook]})
        try:
            yield
        finally:
            project.api.delete(path_of(VERSION, KIND, name=project.name))
            server.shutdown()
