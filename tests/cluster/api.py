"""The test bed's API server, as its administrator. Objects are plain dictionaries."""

import os
import re
import subprocess
import time
from pathlib import Path

import requests

SERVER = "https://127.0.0.1:6443"
NODE_IP = "10.200.0.1"
IMAGE = "localhost/trainlane:test"
BUSYBOX = "localhost/busybox:test"


def state():
    """The running test bed's folder."""
    return Path(os.environ["TRAINLANE_BED"])


def control_plane(*arguments):
    subprocess.run([Path(__file__).parent / "bed/control-plane.sh", *map(str, arguments)], check=True)


def wait_for(condition, seconds=240):
    """Poll at a pace that leaves the cores to the pods."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value


class Refused(Exception):
    def __init__(self, response):
        super().__init__(f"{response.status_code}: {response.text}")
        self.code = response.status_code
        self.message = response.json()["message"] if response.text.startswith("{") else response.text


def path_of(version, kind, namespace=None, name=""):
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    plural = re.sub("y$", "ie", kind.lower()) + "s"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


class Api:
    def __init__(self):
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(state() / "pki/ca.crt")
        self._session.cert = (str(state() / "pki/admin.crt"), str(state() / "pki/admin.key"))

    def send(self, method, path, body=None, **query):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._session.request(
            method, SERVER + path, json=body, params=query, headers={"Content-Type": kind}, timeout=60
        )
        if not response.ok:
            raise Refused(response)
        return response.json() if "json" in response.headers.get("Content-Type", "") else response.text

    def get(self, path, **query):
        """None if there is no such object."""
        try:
            return self.send("GET", path, **query)
        except Refused as refusal:
            if refusal.code != 404:
                raise
        return None

    def items(self, path, **query):
        return (self.get(path, **query) or {}).get("items", [])

    def create(self, thing, namespace=None, **query):
        path = path_of(thing["apiVersion"], thing["kind"], namespace)
        return self.send("POST", path, thing, fieldValidation="Strict", **query)

    def patch(self, path, change):
        return self.send("PATCH", path, change)

    def delete(self, path, **query):
        try:
            self.send("DELETE", path, **query)
        except Refused as refusal:
            if refusal.code != 404:
                raise
