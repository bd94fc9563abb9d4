"""JSON over HTTP with a bearer token, and its faults in words."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainlane.errors import InputError, TrainlaneError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Refused(TrainlaneError):
    def __init__(self, url: str, status: int, reason: str) -> None:
        super().__init__(f"{url} answered {status}: {reason}")
        self.status, self.reason = status, reason


def is_in_cluster(url: str) -> bool:
    return (urlsplit(url).hostname or "").endswith((".svc", ".svc.cluster.local"))


@contextlib.contextmanager
def understood(url: str, what: str) -> Iterator[None]:
    """Around reading a reply that may have any shape."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{url} does not answer as {what} does ({error!r:.100}). Check the URL.") from None


class Service:
    def __init__(self, url: str, token: str, token_variable: str, timeout: float) -> None:
        import requests  # few commands need it

        self.url, self._variable, self._timeout = url, token_variable, (10, timeout)
        self._session = requests.Session()
        if token.strip():
            self._session.headers["Authorization"] = f"Bearer {token.strip()}"
        authority = SERVICE_ACCOUNT / "service-ca.crt"  # OpenShift's, for its Services
        self._verify = str(authority) if is_in_cluster(url) and os.access(authority, os.R_OK) else True

    def call(self, method: str, path: str, body: Any = None, **query: str) -> Any:
        import requests

        url = self.url + path
        try:
            # A redirect would turn a POST into a GET, and most often leads to a login page.
            reply = self._session.request(
                method, url, params=query, json=body, timeout=self._timeout, verify=self._verify, allow_redirects=False
            )
        except requests.exceptions.SSLError:
            raise InputError(
                f"{self.url} has no certificate that we trust. Name its CA's file in REQUESTS_CA_BUNDLE."
            ) from None
        except requests.RequestException as error:
            reason = str(getattr(error.args[0], "reason", error)).rpartition(": ")[2]
            raise TrainlaneError(f"{self.url} cannot be reached: {reason}.") from None
        if reply.status_code in (401, 403) or reply.is_redirect:
            to = f", or use the URL that it leads to, {reply.headers['Location']}" if reply.is_redirect else ""
            raise InputError(
                f"{url} answered {reply.status_code}. Set {self._variable} to a token that may use it{to}."
            )
        if not reply.ok:
            raise Refused(url, reply.status_code, " ".join(reply.text.split())[:300])
        with understood(url, "a JSON API"):
            return reply.json()

    def find(self, path: str, **query: str) -> Any:
        """None where there is no such thing. Some servers call an unknown route a bad request."""
        try:
            return self.call("GET", path, **query)
        except Refused as refusal:
            if refusal.status not in (400, 404, 405):
                raise
        return None
