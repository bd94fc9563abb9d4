"""The lease tells nodes that somebody still follows them, and which attempt may write to the run."""

import contextlib
import threading
import time
from collections.abc import Iterator

from trainlane.errors import Evicted
from trainlane.launch.base import LaunchJob
from trainlane.workspace import RunFolder
from trainlane.workspace.records import Lease


@contextlib.contextmanager
def held(job: LaunchJob) -> Iterator[None]:
    """Renew the lease on a thread, so that a scheduler that does not answer cannot make it lapse."""
    done = threading.Event()

    def grant(*, unattended: bool = False) -> None:
        Lease(attempt=job.folder.name, beat=time.time(), unattended=unattended).save(
            job.folder.run.lease, durable=False
        )

    def renew() -> None:
        while not done.wait(min(job.settings.cluster.lease_seconds / 5, 10)):
            with contextlib.suppress(OSError):
                grant()

    grant()
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    is_evicted = False
    try:
        yield
    except Evicted:
        is_evicted = True
        raise
    finally:
        done.set()
        thread.join()
        if is_evicted:
            grant(unattended=True)
        else:
            revoke(job.folder.run)


def revoke(run: RunFolder) -> None:
    """Nodes and ranks that see this end at once, without saving."""
    try:
        Lease(attempt="", beat=time.time()).save(run.lease, durable=False)
    except OSError:
        run.lease.unlink(missing_ok=True)  # a full disk still allows this, and it too forbids writing
