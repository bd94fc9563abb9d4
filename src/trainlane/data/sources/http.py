"""One file over HTTP(S): mirrors, bounded retries, and continuing a transfer that was cut."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainlane import console
from trainlane.data.sources.archives import is_web_page
from trainlane.data.sources.credentials import restore
from trainlane.data.sources.rate_limits import Throttle, asked_pause
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace.files import sha256_of
from trainlane.workspace.records import Record

if TYPE_CHECKING:  # it is slow to import, and most steps download nothing
    import requests

TRIES = 4  # for each address, without getting further
MAX_TRIES = 100
_FIRST_PAUSE = 0.25
_TIMEOUT = (15, 60)


class Stamp(Record):
    """What a server says of a file's version."""

    etag: str = ""
    modified: str = ""
    size: int | None = None

    @property
    def tells_versions(self) -> bool:
        return bool(self.etag or self.modified)


class Fault(Exception):
    """One try failed. A passing fault may go away by itself."""

    def __init__(self, reason: str, *, passing: bool, is_final: bool = False) -> None:
        super().__init__(reason)
        self.passing, self.is_final = passing, is_final or not passing


@contextlib.contextmanager
def _as_faults() -> Iterator[None]:
    import requests
    import urllib3

    try:
        yield
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _network_fault(error) from None


def _network_fault(error: Exception) -> Fault:
    import requests
    import urllib3

    # The library's own text quotes the whole URL, signature included.
    if isinstance(error, requests.exceptions.SSLError):
        return Fault("its certificate is not trusted; name your CA in REQUESTS_CA_BUNDLE", passing=False)
    if isinstance(error, ValueError | requests.TooManyRedirects):
        return Fault("it is not a usable address", passing=False)
    if isinstance(error, requests.Timeout | urllib3.exceptions.TimeoutError):
        return Fault("it timed out", passing=True)
    return Fault(
        "no connection" if isinstance(error, requests.ConnectionError) else "the transfer was cut",
        passing=True,
    )


def _request(method: str, address: str, headers: dict[str, str]) -> "requests.Response":
    import requests

    headers, throttle = {"Accept-Encoding": "identity", **headers}, Throttle("the server")
    while True:
        with _as_faults():
            response = requests.request(method, restore(address), headers=headers, stream=True, timeout=_TIMEOUT)
        if (pause := asked_pause(response.status_code, response.headers)) is None:
            return response
        response.close()
        if not throttle.wait(pause):
            raise Fault(f"it goes on limiting our requests (HTTP {response.status_code})", passing=True, is_final=True)


def _stamp(response: "requests.Response") -> Stamp:
    status, headers = response.status_code, response.headers
    if status not in (200, 206):
        raise Fault(f"HTTP {status} {response.reason}", passing=status in (408, 429) or status >= 500)
    size = headers.get("Content-Range", "").rpartition("/")[2] if status == 206 else headers.get("Content-Length", "")
    return Stamp(
        etag=headers.get("ETag", ""),
        modified=headers.get("Last-Modified", ""),
        size=int(size) if size.isdigit() else None,
    )


def probe(address: str) -> Stamp:
    """Ask which version a server has, without transferring it."""
    with _request("HEAD", address, {}) as response:
        if response.ok:
            return _stamp(response)
    with _request("GET", address, {"Range": "bytes=0-0"}) as response:  # signed URLs allow only GET
        return _stamp(response)


def _transfer(address: str, path: Path, note: Path, *, checked_later: bool) -> Stamp:
    """Complete `path`. `note` says which version its bytes so far came from."""
    earlier = Stamp.peek(note)
    offset = path.stat().st_size if earlier and path.exists() else 0
    with _request("GET", address, {"Range": f"bytes={offset}-"} if offset else {}) as response:
        stamp = Stamp() if offset and response.status_code == 416 else _stamp(response)
        if response.status_code == 200:
            offset = 0
        elif not re.match(rf"bytes {offset}-", response.headers.get("Content-Range", "")) or not (
            checked_later or stamp == earlier
        ):
            note.unlink(missing_ok=True)
            raise Fault("the file changed during the transfer", passing=True)
        progress = console.Progress("downloading", stamp.size or 0)
        with path.open("ab" if offset else "wb") as file:
            stamp.save(note)
            with _as_faults():
                while chunk := response.raw.read1(1 << 20, decode_content=False):
                    offset += file.write(chunk)
                    progress.update(offset, console.size(offset))
    if stamp.size not in (None, offset):
        raise Fault("the transfer was cut", passing=True)
    return stamp


def _from_address(address: str, path: Path, sha256: str) -> tuple[str, Stamp]:
    note = path.with_name(f"{path.name}.json")
    earlier = Stamp.peek(note)
    if earlier and not (sha256 or earlier.tells_versions):
        note.unlink()  # nothing would show whether an earlier run's bytes still belong to this file
    inherited = note.exists()
    failures = tries = furthest = 0
    while True:
        try:
            stamp = _transfer(address, path, note, checked_later=bool(sha256))
            digest = sha256_of(path)
            note.unlink()
            if is_web_page(path):
                problem = "it sent an HTML page, not the data"
            elif not digest.startswith(sha256):
                problem = f"wrong checksum: its SHA-256 is {digest}, and {sha256} was expected"
            else:
                return digest, stamp
            path.unlink()
            retry, inherited = inherited, False  # the bad bytes may have come from another mirror
            raise Fault(problem, passing=retry)
        except Fault as fault:
            reached = path.stat().st_size if path.exists() else 0
            failures = 1 if reached > furthest else failures + 1
            furthest, tries = max(furthest, reached), tries + 1
            if fault.is_final or failures >= TRIES or tries >= MAX_TRIES:
                raise
            time.sleep(_FIRST_PAUSE * 3 ** (failures - 1))


def download(addresses: Sequence[str], path: Path, sha256: str = "") -> tuple[str, str, Stamp]:
    """Fill `path` from the first address that works. Gives that address, the digest and the version.

    `sha256` may be a prefix. What a failed call has fetched stays, for the next to continue.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if sha256 and path.exists() and (digest := sha256_of(path)).startswith(sha256):
        return addresses[0], digest, Stamp()
    faults: list[tuple[str, Fault]] = []
    for address in addresses:
        if faults:
            console.warn(f"{faults[-1][0]}: {faults[-1][1]}; trying the next mirror")
        try:
            return address, *_from_address(address, path, sha256)
        except Fault as fault:
            faults.append((address, fault))
        except OSError as error:
            error.filename = str(path.parent)
            raise
    kind = TrainlaneError if any(fault.passing for _, fault in faults) else InputError
    listed = (f"  {address}: {fault}" for address, fault in faults)
    raise kind("The download failed. Check the address and its checksum, or give a local copy.", *listed)
