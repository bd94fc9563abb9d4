"""Other projects' real servers, as processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import requests

from trainlane import host


def program(name):
    return Path(os.environ["TRAINLANE_SERVERS"], "bin", name)


class Server:
    def __init__(self, folder, health, command):
        """`command` is a function of the port."""
        self.port, self._health, self._log = host.free_port(), health, folder / "server.log"
        self.url, self._command = f"http://127.0.0.1:{self.port}", list(map(str, command(self.port)))

    def __enter__(self):
        with self._log.open("a") as log:
            options = {"stdout": log, "stderr": log, "cwd": self._log.parent, "start_new_session": True}
            self._process = subprocess.Popen(self._command, **options)
        while True:
            assert self._process.poll() is None, self._log.read_text()[-3000:]
            with contextlib.suppress(requests.RequestException):
                if requests.get(self.url + self._health, timeout=5).ok:
                    return self
            time.sleep(0.3)

    def __exit__(self, *_):
        host.send(host.family(self._process.pid), signal.SIGKILL)
        self._process.wait()


def mlflow(folder):
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder / "artifacts"]
    return Server(folder, "/health", lambda port: [program("mlflow"), "server", *store, "--workers=1", "--port", port])


def kserve(folder, models):
    """`models` has each name's ONNX file, and what the server does to an input first."""
    script, given = (
        Path(__file__).with_name("onnx_predictor.py"),
        [":".join(map(str, (n, *m))) for n, m in models.items()],
    )
    return Server(folder, "/v2/health/ready", lambda port: [program("python"), script, port, *given])


def transformers(folder, *options):
    """It loads whichever folder a request names."""
    command = [Path(sys.executable).with_name("transformers"), "serve", "--device=cpu", "--host=127.0.0.1", *options]
    return Server(folder, "/health", lambda port: [*command, "--port", port])
