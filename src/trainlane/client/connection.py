"""Finds a pipeline server, connects KFP's client to it, and puts its faults into words."""

import contextlib
import io
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainlane.data.parallel import drain
from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import Unreachable
from trainlane.rest import SERVICE_ACCOUNT

TOKEN_VARIABLE = "TRAINLANE_TOKEN"

_RUNTIME = Path("/opt/app-root/runtimes/odh_dsp.json")  # which OpenShift AI mounts into a workbench
_TIMEOUT = 60

Answer = TypeVar("Answer")


def _workbench() -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(_RUNTIME.read_bytes())["metadata"])
    return {}


def _with_scheme(address: str) -> str:
    return (address if "://" in address or not address else f"https://{address}").rstrip("/")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


@dataclass
class _Bearer:
    """Reads a token's file for each request, as the kubelet replaces it every hour."""

    token: str
    file: Path | None

    def refresh_api_key_hook(self, configuration: Any) -> None:
        configuration.api_key["authorization"] = self.token or (_read(self.file) if self.file else "")


class Connection:
    def __init__(self, endpoint: str, token: str, ca_bundle: str | Path, namespace: str) -> None:
        workbench, variables = _workbench(), os.environ
        found = _with_scheme(variables.get("KF_PIPELINES_ENDPOINT") or workbench.get("api_endpoint", ""))
        self.endpoint = _with_scheme(endpoint) or found
        if not self.endpoint:
            raise InputError("No pipeline server is known. Give --endpoint, or set KF_PIPELINES_ENDPOINT.")
        is_ours = self.endpoint == found
        is_workbench = self.endpoint == _with_scheme(workbench.get("api_endpoint", ""))
        self._dashboard = workbench.get("public_api_endpoint", "").rstrip("/") if is_workbench else ""
        self._pages = self._dashboard.replace("/external/elyra/", "/external/pipelinesSdk/") or self.endpoint
        # This pod's own token goes only to the server that this pod was given.
        file = Path(variables.get("KF_PIPELINES_SA_TOKEN_PATH", SERVICE_ACCOUNT / "token")) if is_ours else None
        bearer = _Bearer(token or variables.get(TOKEN_VARIABLE, ""), file)
        ca_bundle = (
            ca_bundle or variables.get("KF_PIPELINES_SSL_SA_CERTS") or variables.get("PIPELINES_SSL_SA_CERTS", "")
        )
        if ca_bundle and not Path(ca_bundle).is_file():
            raise InputError(f"The CA bundle {ca_bundle} is not a file.")
        self.namespace = namespace or _read(SERVICE_ACCOUNT / "namespace") or "default"
        self._options = {
            "host": self.endpoint,
            "ui_host": self._pages,  # for the links that it shows in a notebook
            # With no namespace, or `kubeflow`, it asks the server for one, and retries a refusal for half a minute.
            "namespace": "default",
            "ssl_ca_cert": str(ca_bundle) or None,
            "credentials": bearer if bearer.token or (file and _read(file)) else None,
        }

    def run_url(self, run_id: str) -> str:
        if self._dashboard:
            return f"{self._dashboard}/runs/{run_id}"
        return f"{self.endpoint}/#/runs/details/{run_id}"

    def experiment_url(self, experiment_id: str) -> str:
        return f"{self._pages}/#/experiments/details/{experiment_id}"

    def call(self, action: Callable[[Any], Answer]) -> Answer:
        """Act with KFP's client. Faults that may pass are raised as `Unreachable`."""
        import kfp  # it takes a second to import
        import urllib3
        from kfp_server_api import ApiException

        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                # The client offers no timeout, and would wait for ever.
                return drain(map(action, [kfp.Client(**self._options)]), _TIMEOUT)[0]
        except TimeoutError:
            raise Unreachable(f"{self.endpoint} cannot be reached: it timed out after {_TIMEOUT} s") from None
        except ApiException as error:
            raise self._explain(error) from None
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", None) or error
            if "CERTIFICATE_VERIFY_FAILED" in str(reason):
                raise InputError(
                    f"The certificate of {self.endpoint} is not trusted. Name its CA's file with --ca-bundle."
                ) from None
            raise Unreachable(f"{self.endpoint} cannot be reached: {str(reason).rpartition('>: ')[2]}") from None

    def text(self, path: str) -> str:
        """What an address gives for which KFP's client has no method."""

        def get(client: Any) -> str:
            options = {"auth_settings": ["Bearer"], "_return_http_data_only": True, "_preload_content": False}
            return str(client._run_api.api_client.call_api(path, "GET", **options).data.decode(errors="replace"))

        return self.call(get)

    def retry_run(self, run_id: str) -> None:
        self.call(lambda client: client._run_api.run_service_retry_run(run_id))

    def _explain(self, error: Any) -> Exception:
        said = error.reason
        with contextlib.suppress(ValueError, TypeError, KeyError):
            said = json.loads(error.body)["message"]
        answer = f"{self.endpoint} answered {error.status}: {str(said).rstrip('.')}."
        if error.status in (401, 403):
            return InputError(
                f"{answer} Set {TOKEN_VARIABLE} to a token that may use it (`oc whoami -t` prints yours), "
                f"and check --namespace (now {self.namespace})."
            )
        if error.status == 429 or error.status >= 500:
            return Unreachable(answer)
        return InputError(answer) if error.status in (400, 404) else TrainlaneError(answer)
