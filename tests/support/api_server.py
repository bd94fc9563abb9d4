"""A loopback fake for the Kubernetes API server that misbehaves on demand. Tests write the pods' states."""

import http.server
import json
import socket
import struct
import threading
from urllib.parse import parse_qsl, urlsplit

import yaml

NAMESPACE = "team"
CREATED = "2030-01-02T00:00:00Z"


def container(**state):
    return {"containerStatuses": [{"name": "pytorch", "image": "trainlane:1", "state": state}]}


def ended(code, reason="Error", message=""):
    return container(terminated={"exitCode": code, "reason": reason, "message": message})


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}


RUNNING = container(running={})


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server, address = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        query = dict(parse_qsl(address.query))
        server.requests.append((self.command, address.path, query))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            code, content = fault, {"message": "it cannot do that now"}
        elif self.headers["Authorization"] != f"Bearer {server.token}":
            code, content = 401, {"message": "Unauthorized"}
        else:
            code, content = server.serve(self.command, address.path, query, body)
        if fault == "reset":  # after the request has had its effect
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
            return
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


class ApiServer(http.server.ThreadingHTTPServer):
    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.kubeconfig = kubeconfig
        self.requests, self.faults, self.created, self.forbidden = [], [], [], set()
        self.jobs, self.pods, self.events, self.logs = {}, {}, [], {}
        self.spare_pods = []
        self.queued = {"PyTorchJob", "TrainJob"}  # the kinds that Kueue manages
        self.documents = {}  # anything else, by its path
        self.rotate("first")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def rotate(self, token):
        self.token = token
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def set_pod(self, node, status, generation=0):
        role, index = ("worker", node - 1) if node else ("master", 0)
        labels = {"training.kubeflow.org/replica-type": role, "training.kubeflow.org/replica-index": str(index)}
        metadata = {
            "name": f"{role}-{index}",
            "uid": f"{node}-{generation}",
            "labels": labels,
            "creationTimestamp": CREATED,
        }
        is_placed = "PodScheduled" not in str(status)
        self.pods[node] = {
            "metadata": metadata,
            "spec": {"nodeName": f"machine-{node}"} if is_placed else {},
            "status": status,
        }

    def warn(self, about, reason, message, created=CREATED):
        event = {"involvedObject": {"name": about}, "reason": reason, "message": message}
        self.events.append(event | {"metadata": {"creationTimestamp": created}})

    def serve(self, method, path, query, body):
        plural, name, *rest = [*path.partition(f"/namespaces/{NAMESPACE}/")[2].split("/"), ""]
        if plural in self.forbidden:
            return 403, {"message": f'User "runner" cannot use resource "{plural}"'}
        if path in self.documents:
            return 200, self.documents[path]
        if plural in ("pytorchjobs", "trainjobs"):
            return self._serve_job(method, name or body["metadata"]["name"], query, body)
        if plural == "pods" and "log" in rest:
            return 200, self.logs.get((name, query.get("previous", "").lower() == "true"), "")
        if plural == "pods" and query.get("labelSelector", "").endswith("-spare"):
            return 200, {"items": self.spare_pods}
        if plural in ("pods", "events") and not name:
            return 200, {"items": list(self.pods.values()) if plural == "pods" else self.events}
        return 404, "404 page not found"

    def _serve_job(self, method, name, query, body):
        if method == "POST":
            if name in self.jobs:
                return 409, {"message": "already exists"}
            if "kueue.x-k8s.io/queue-name" in body["metadata"]["labels"] and body["kind"] in self.queued:
                body["spec"].get("runPolicy", body["spec"])["suspend"] = True
            if "dryRun" not in query:
                self.created.append(body)
                self.jobs[name] = body | {"metadata": body["metadata"] | {"creationTimestamp": CREATED}}
            return 201, body
        if name not in self.jobs:
            return 404, {"message": f'"{name}" not found'}
        if method == "DELETE":
            if not name.endswith("-spare"):
                self.pods.clear()
            return 200, self.jobs.pop(name)
        if method == "PATCH":
            self.jobs[name]["metadata"] |= body["metadata"]
        return 200, self.jobs[name]

    def handle_error(self, *_):
        pass  # it hangs up on purpose

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
