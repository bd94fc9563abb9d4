"""Keeps the secrets in signed URLs out of settings, parameters and logs.

Settings hold such a URL without its secret parts. The whole one travels in a variable.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import parse_qsl, urlsplit

from trainlane.errors import InputError
from trainlane.settings import Settings

VARIABLE = "TRAINLANE_SIGNED_URLS"

_SECRET_KEY = re.compile(r"sig|token|credential|secret|passw|auth|key$", re.IGNORECASE)


def redact(address: str) -> str:
    """The address without a password or a signing query. Any other text comes back as it is."""
    if not address.startswith(("http://", "https://")):
        return address
    try:
        parts = urlsplit(address)
    except ValueError:
        return address.partition("?")[0]
    is_signed = any(_SECRET_KEY.search(key) for key, _ in parse_qsl(parts.query))
    if not is_signed and "@" not in parts.netloc:
        return address
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="" if is_signed else parts.query).geturl()


@contextlib.contextmanager
def provided(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the length of a block. That is where the S3 and hub clients look for credentials."""
    before = {key: os.environ.get(key) for key in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


def restore(address: str) -> str:
    """The signed form of an address, if one was given."""
    return next((signed for signed in os.environ.get(VARIABLE, "").split() if redact(signed) == address), address)


def separate(settings: Settings) -> tuple[Settings, list[str]]:
    """Settings that are safe to store, and the signed URLs that were taken out of them."""
    data, model = settings.data, settings.model
    signed = [address for address in (data.source, *data.mirrors, model.weights) if redact(address) != address]
    safe = settings.replace(
        data={"source": redact(data.source), "mirrors": [redact(mirror) for mirror in data.mirrors]},
        model={"weights": redact(model.weights)},
    )
    return safe, [address.replace(" ", "%20") for address in signed]


def refuse_signed(settings: Settings) -> None:
    """For settings that travel as a pipeline's parameters, which anyone who sees the run can read."""
    if signed := separate(settings)[1]:
        raise InputError(
            f"The address {redact(signed[0])} is given with a signature or a password. Give it without, "
            f"and put the whole URL under the key {VARIABLE} of the secret that data.secret names."
        )
