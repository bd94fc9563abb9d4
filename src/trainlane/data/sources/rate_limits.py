"""Waits for a server that limits how often we ask."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

from trainlane import console

# Seconds in all, where a server says how long to wait and where it does not. The hub's window is five minutes.
_PATIENCE, _BLIND_PATIENCE = 900, 65


def asked_pause(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds for which a reply tells us to stay away. 0 for a limit that names none, and None for no limit."""
    after = headers.get("Retry-After", "").strip()
    if status not in (429, 503) or (status == 503 and not after):
        return None
    if after.isdecimal():
        return float(after)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return float(reset[1]) if (reset := re.search(r";\s*t=(\d+)", headers.get("RateLimit", ""))) else 0


class Throttle:
    def __init__(self, server: str) -> None:
        self._server, self._waited = server, 0.0

    def wait(self, asked: float | None) -> bool:
        """Whether to ask again."""
        if asked is None:
            return False
        pause = asked or self._waited + 0.25
        if self._waited + pause > (_PATIENCE if asked else _BLIND_PATIENCE):
            return False
        if pause >= 4:
            console.note(f"{self._server} limits our requests; waiting {pause:.0f} s")
        time.sleep(pause)
        self._waited += pause
        return True
