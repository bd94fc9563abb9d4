"""`fork_client.py ADDRESS COMMAND...` has `fork_server` do what the command would. As a file, it starts quickly."""

import contextlib
import json
import os
import signal
import socket
import sys


def main(address: str, *command: str) -> int:
    with socket.socket(socket.AF_UNIX) as server:
        is_served = False
        with contextlib.suppress(OSError):
            server.connect(address)
            is_served = server.recv(1) == b"?"
        if not is_served:
            os.execv(command[0], command)
        for number in (signal.SIGINT, signal.SIGTERM):  # they reach the step too, which may need time to save
            signal.signal(number, signal.SIG_IGN)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
        code = int(server.recv(16) or 1)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
