"""Copies files to and from a PVC."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trainlane import console, host
from trainlane.client.display import shown_on_stderr
from trainlane.client.remotely import connected
from trainlane.client.request import explained
from trainlane.errors import InputError
from trainlane.remote import address, transfer
from trainlane.remote.channel import PROTOCOL, Channel, Pipes
from trainlane.remote.transfer import Copy
from trainlane.workspace.layout import MOUNT


@contextlib.contextmanager
def _on_this_machine() -> Iterator[Channel]:
    command = host.python("trainlane.remote.agent", "serve")
    agent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    with shown_on_stderr(), agent:
        assert agent.stdin and agent.stdout
        try:
            yield Channel(Pipes(agent.stdout.fileno(), agent.stdin.fileno()))
        finally:
            agent.kill()
            agent.wait()


def _progress() -> transfer.Progress:
    bar = console.Progress("copying", 0)

    def update(done: int, total: int) -> None:
        bar.total = total
        if done < total:  # the caller tells of the end
            bar.update(done, f"{console.size(done)} of {console.size(total)}")

    return update


@explained()
def cp(source: str | Path, target: str | Path) -> Copy:
    """Copy a file or a folder. Each file is checked by its checksum, and what the target has is not sent again.

    Args:
        source: A path, or `pvc://CLAIM/PATH`.
        target: Likewise, and the copy's own name. If it ends in `/`, or is `.` or a PVC's root, the copy goes into it.
            Files that it has and the source lacks are left.

    Returns:
        Where the copy is, and what was sent.

    Raises:
        InputError: The source or the PVC does not exist, or a file and a folder have the same name.
        TrainlaneError: The pod cannot start, or the connection was lost. The same call goes on where it was.
    """
    far_source, far_target = address.parse(source), address.parse(target)
    if other := next((path for path in map(str, (source, target)) if "://" in path and not address.parse(path)), ""):
        raise InputError(f"`trainlane cp` takes paths of this machine and pvc://CLAIM/PATH, and not {other}.")
    if far_source and far_target:
        raise InputError("Only one of the two may be on a PVC. Copy to this machine first.")
    start = Path(far_source.in_pod if far_source else Path(source).expanduser())
    end = Path(far_target.in_pod if far_target else Path(target).expanduser().resolve())
    name = (
        PurePosixPath(str(far_source)).name
        if far_source
        else start.absolute().name.replace("..", "") or start.resolve().name
    )
    if str(target).endswith("/") or Path(target).name in ("", "..") or (far_target and not far_target.path):
        end /= name
    if not (far_source or start.exists()):
        raise InputError(f"There is no file or folder {start}.")
    far = far_source or far_target
    with connected(far.claim) if far else _on_this_machine() as channel:
        if far_target:
            channel.send(protocol=PROTOCOL, receive=str(end), name=name)
            made = transfer.send(channel, start, _progress())
            made["target"] = f"pvc://{far_target.claim}{made['target'].removeprefix(MOUNT)}"
        else:
            channel.send(protocol=PROTOCOL, send=str(start))
            made = transfer.receive(channel, end, name, _progress())
    return Copy(**made)
