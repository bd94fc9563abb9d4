"""The API server as plain JSON, with its faults sorted into those that pass and those that need the user."""

import json
import os
import time
from pathlib import Path
from typing import Any

import yaml

from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import Unreachable
from trainlane.rest import SERVICE_ACCOUNT

Object = dict[str, Any]

_TIMEOUT = (5, 30)
_ROTATION_SECONDS = 3  # a token that is being rotated fails once or twice
_START_SECONDS = 20  # a server that has just started denies everybody, until it has read the accounts and roles


class Refused(TrainlaneError):
    """The server understood, and said no."""

    def __init__(self, status: int, message: str, kind: str = "") -> None:
        super().__init__(*message.splitlines())
        self.status, self.kind = status, kind  # the plural of the resource at fault, if the server names one


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def as_yaml(*documents: Object) -> str:
    return yaml.dump_all(documents, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True, width=120)


def own_namespace() -> str:
    """Empty outside a pod."""
    file = SERVICE_ACCOUNT / "namespace"
    return file.read_text().strip() if "KUBERNETES_SERVICE_HOST" in os.environ and file.exists() else ""


def _connect() -> tuple[Any, str]:
    """A client and its namespace. The library's own fallback, localhost, is never used."""
    from kubernetes import client, config  # half a second that other launchers need not pay

    configuration = client.Configuration()
    files = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    try:
        if any(os.path.isfile(file) for file in files.split(os.pathsep)):  # noqa: PTH113 (Path's raises on no access)
            config.load_kube_config(files, client_configuration=configuration, persist_config=False)
            namespace = config.list_kube_config_contexts(files)[1]["context"].get("namespace") or "default"
        else:
            config.load_incluster_config(configuration)
            namespace = own_namespace()
    except config.ConfigException as error:
        raise InputError(f"No Kubernetes cluster is configured ({error}) Log in, or set KUBECONFIG.") from None
    except (yaml.YAMLError, TypeError, KeyError, OSError) as error:  # its text may quote a token
        raise InputError(f"The kubeconfig {files} cannot be read ({type(error).__name__}). Log in again.") from None
    configuration.retries = False
    return client.ApiClient(configuration), namespace


class Api:
    def __init__(self, namespace: str = "", advice: str = "") -> None:
        """`advice` is for a request that is denied."""
        self._client, default = _connect()
        self.namespace = namespace or default
        self._advice = advice or f"Ask for the Role that `trainlane setup --namespace {self.namespace}` prints."
        self._granted: set[tuple[str, str]] = set()
        self._denied_since: dict[tuple[str, str], float] = {}

    def path(self, version: str, plural: str, name: str = "") -> str:
        root = "apis" if "/" in version else "api"
        return f"/{root}/{version}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def request(self, method: str, path: str, body: Object | None = None, **query: object) -> bytes:
        import urllib3
        from kubernetes.client import ApiException

        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Accept": "application/json, */*", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=_TIMEOUT,
            )
            content: bytes = response.data
        except ApiException as error:
            raise self._sort(error, (method, path)) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise Unreachable(f"{type(error).__name__} from {self._client.configuration.host}") from None
        self._granted.add((method, path))
        self._denied_since.pop((method, path), None)
        return content

    def execute(self, pod: str, container: str, command: list[str]) -> Any:
        """Start a command in a pod. Gives the WebSocket, on which each message starts with its stream's number."""
        from kubernetes.client import ApiException, CoreV1Api
        from kubernetes.stream import stream

        streams = {"stdin": True, "stdout": True, "stderr": True, "_preload_content": False}
        try:
            connect = CoreV1Api(self._client).connect_get_namespaced_pod_exec
            return stream(connect, pod, self.namespace, container=container, command=command, **streams).sock
        except ApiException as error:
            reason = str(error.reason).partition(" -+-+- ")[0]
            advice = [self._advice] if "403" in reason else []
            raise TrainlaneError(f"No command can be run in the pod {pod}: {reason}.", *advice) from None

    def _sort(self, error: Any, request: tuple[str, str]) -> Exception:
        try:
            answer = json.loads(error.body)
            message, kind = answer["message"], (answer.get("details") or {}).get("kind", "")
        except (TypeError, ValueError, KeyError):
            message, kind = str(error.reason), ""
        if "CERTIFICATE_VERIFY_FAILED" in message:
            return Refused(0, "The API server's certificate is not trusted. Check the CA in your kubeconfig.")
        is_denied = error.status == 401 or (error.status == 403 and " cannot " in message)
        is_busy = error.status in (0, 408, 429) or error.status >= 500
        if is_busy or (is_denied and self._may_pass(error.status, request)):
            if error.status == 401:
                self._client = _connect()[0]  # which reads the token again
            return Unreachable(f"{error.status or 'TLS'}: {message[:200]}")
        if error.status == 401:
            return Refused(401, "The API server does not accept our credentials (401). Log in again.")
        if is_denied:
            message += f"\n{self._advice}"
        return Refused(error.status, f"The API server refused ({error.status}): {message}", kind)

    def _may_pass(self, status: int, request: tuple[str, str]) -> bool:
        timeout = _START_SECONDS if request in self._granted else _ROTATION_SECONDS if status == 401 else 0
        now = time.monotonic()
        return now - self._denied_since.setdefault(request, now) < timeout

    def find(self, path: str, **query: object) -> Object | None:
        try:
            found: Object = json.loads(self.request("GET", path, None, **query))
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise
        return found

    def items(self, plural: str, **query: object) -> list[Object]:
        return list((self.find(self.path("v1", plural), **query) or {}).get("items") or [])

    def serves(self, version: str, plural: str) -> bool:
        """The group alone proves nothing: notebooks share PyTorchJob's."""
        return any(item["name"] == plural for item in (self.find(f"/apis/{version}") or {}).get("resources", []))
