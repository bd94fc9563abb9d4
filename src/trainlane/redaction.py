"""What counts as a secret, and how it is taken out of text. Settings, messages, logs and pages all go through here."""

import functools
import hashlib
import json
import os
import re
from typing import Any
from urllib.parse import unquote

from trainlane.escaping import printable

SIGNED_URLS = "TRAINLANE_SIGNED_URLS"  # whole URLs, separated by white space
SECRET_ENV = "TRAINLANE_SECRET_ENV"  # the part of `cluster.env` that is not stored, as JSON
MASK = "***"

_SHORTEST_MASKED = 8  # a shorter value would match ordinary words and numbers

_URL = re.compile(r"(?<![a-z0-9+.-])([a-z][a-z0-9+.-]{0,20}://)([^\s\"<>]*[^\s\"<>'.,:)])", re.IGNORECASE)
# An AWS secret key may hold slashes. A port, and an image's tag before its digest, are no passwords.
_PASSWORD = re.compile(r"[^/:?#]*:(?!\d+[/?#]|\d+$|[^\[]*\])[^@]*@(?:[^/?#@]*@)*(?!sha256:)")
_USER = re.compile(r"[^/?#]*@")
_TAKES_TOKEN_AS_USER = ("http://", "https://", "s3://", "hf://")
_PROXY = re.compile(r"[^\s:/@]+:[^\s/]+@(?!sha256:)[\w.-]+(:\d+)?/?")  # curl takes one without a scheme

_SECRET_PARAMETER = re.compile(
    r"(?<![a-z])(sig|jwt|pwd|pass|otp|pat|sas|hmac|sid)(?![a-z])|signature|token(?!i[sz]e)|credential|secret|passw"
    r"|auth(?!or(?!i[sz]))|session|ticket|(?<![a-z])code$|key$",
    re.IGNORECASE,
)
_MAY_NAME_THE_FILE = re.compile(r"code$|key$|session|ticket|sid", re.IGNORECASE)
# These are not secret, but are new in each signing. They are those of S3, CloudFront, GCS, OSS and Azure.
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-(?!version).*|expires?|expiry|exp|policy|key-pair-id|(aws|oss)accesskeyid|googleaccessid"
    r"|s(v|s|rt|p|e|t|pr|ip|r|i|dd|es|koid|ktid|kt|ke|ks|kv|aoid|uoid|cid)",
    re.IGNORECASE,
)

_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|(API|ACCESS|ACCOUNT|SECRET|PRIVATE)_?KEY(_ID)?"
    r"|(^|_)(PASS|PAT|JWT|SAS|AUTH|AUTHORIZATION|CREDENTIALS?)|_PWD|_KEY)$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((BOS|EOS|PAD|UNK|SEP|CLS|MASK|START|END|STOP|SPECIAL|IMAGE|NEW|PER)_TOKEN"
    r"|(CACHE|SORT|GROUP|PARTITION|PRIMARY|OBJECT|S3|PUBLIC|ID|DATA|TEXT|LABEL|IMAGE|INPUT|OUTPUT|TARGET|METRIC"
    r"|PROMPT|RESPONSE|MODEL|SPLIT)_KEY|(FORWARD|BACKWARD|FIRST|SECOND|SINGLE|ONE|TWO)_PASS"
    r"|^(DATA|MODEL|GATE)_SECRET)$"
)
# A switch, a reference to a variable or a file, or one of a tokenizer's special tokens.
_HARMLESS_VALUE = re.compile(
    r"|(?i:true|false|yes|no|on|off|none)|\d{1,3}|\$([{(].*|[A-Z_\d]+)|`.*|<.*>|(~|\.{0,2})/[\w./-]*"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]{1,64})=[\"']?([^\s\"';&,]+)")
_OPTION = re.compile(r"(?<!\S)(--[\w-]{1,64}) +[\"']?(?!-)([^\s\"';&]{8,})")  # a shorter word may be prose
_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*|sha256~[\w-]{40,})"
    r"|(?<=Bearer )[\w.~+/-]{12,}=*|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)


def _split(address: str) -> tuple[str, dict[str, str]]:
    """The address without its secrets, and those by their parameter's name. That of the user's part is empty."""
    scheme, separator, rest = address.partition("://")
    scheme += separator
    secrets = {}
    user = _PASSWORD.match(rest) or (_USER.match(rest) if scheme.lower() in _TAKES_TOKEN_AS_USER else None)
    if user:
        secrets[""], rest = user[0][:-1].split(":", 1)[-1], rest[user.end() :]
    rest, _, fragment = rest.partition("#")
    path, _, query = rest.partition("?")
    for mark, text in (("?", query), ("#", fragment)):
        items = [(unquote(item.partition("=")[0]), item) for item in text.split("&") if item]
        found = {name: item.partition("=")[2] for name, item in items if "=" in item and _SECRET_PARAMETER.search(name)}
        kept = [item for name, item in items if name not in found and not _SIGNING_PARAMETER.fullmatch(name)]
        text = "&".join(kept) if found else text
        path += mark + text if text else ""
        secrets |= found
    return (scheme + path if secrets else address), secrets


def redact_url(address: str) -> str:
    """The address without a password or a signature. Any other text comes back as it is."""
    return _split(address)[0] if _URL.match(address) else address


def url_identity(address: str) -> str:
    """What a URL names, however it is signed. A `key` may be a secret or the file's name, so its hash counts."""
    safe, secrets = _split(address)
    unclear = sorted(item for item in secrets.items() if _MAY_NAME_THE_FILE.search(item[0]))
    return f"{safe} {hashlib.sha256(ascii(unclear).encode()).hexdigest()[:16]}" if unclear else safe


def signed_forms(address: str) -> list[str]:
    """The URLs in `SIGNED_URLS` that an address stands for. It may also leave out their whole query."""
    address, known = address.replace(" ", "%20"), os.environ.get(SIGNED_URLS, "").split()
    exact = [signed for signed in known if redact_url(signed) == address]
    return exact or [signed for signed in known if redact_url(signed).partition("?")[0] == address]


def is_secret_name(name: str, value: str) -> bool:
    """Whether an environment variable or an option has a credential's name, and is given a value that may be one."""
    name = re.sub(r"[.-]", "_", name.lstrip("-").upper())
    return bool(_SECRET_NAME.search(name) and not _HARMLESS_NAME.search(name) and not _HARMLESS_VALUE.fullmatch(value))


def _without_patterns(text: str) -> str:
    text = _URL.sub(lambda url: _split(url[0])[0], text)
    text = _ASSIGNMENT.sub(lambda pair: f"{pair[1]}={MASK}" if is_secret_name(pair[1], pair[2]) else pair[0], text)
    text = _OPTION.sub(lambda pair: f"{pair[1]} {MASK}" if is_secret_name(pair[1], pair[2]) else pair[0], text)
    return _TOKEN.sub(MASK, text)


def is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name, value) or masked(value) != value or bool(_PROXY.fullmatch(value))


def masked(value: Any, key: str = "") -> Any:
    """A setting's value, or a mapping of them, without what looks like a secret."""
    if isinstance(value, str):
        return _without_patterns(redact_url(value))
    if isinstance(value, list):
        options = [item if str(item).startswith("--") and "=" not in item else "" for item in value]
        return [
            MASK if not str(item).startswith("-") and is_secret_name(option, str(item)) else masked(item)
            for option, item in zip(["", *options], value, strict=False)
        ]
    if not isinstance(value, dict):
        return value
    if key.rpartition(".")[2] == "env":
        return {name: MASK if is_secret_variable(str(name), str(text)) else text for name, text in value.items()}
    if value.keys() == {"name", "value"} and is_secret_variable(str(value["name"]), str(value["value"])):  # of a pod
        return value | {"value": MASK}
    return {name: masked(item, str(name)) for name, item in value.items()}


def secret_env() -> dict[str, str]:
    variables: dict[str, str] = json.loads(os.environ.get(SECRET_ENV) or "{}")
    return variables


@functools.lru_cache(maxsize=4)
def _secret_values(environment: tuple[tuple[str, str], ...]) -> list[str]:
    values = set()
    for name, value in (*environment, *secret_env().items()):
        if is_secret_name(name, value) and not name.upper().endswith("_ID"):  # an access key's id is often a plain word
            values.add(value)
        elif _PROXY.fullmatch(value):
            values.add(value.partition(":")[2].rpartition("@")[0])
        for url in _URL.finditer(value):
            values.update(secret for key, secret in _split(url[0])[1].items() if not _MAY_NAME_THE_FILE.search(key))
    return sorted((value for value in values if len(value) >= _SHORTEST_MASKED), key=len, reverse=True)


def redact(text: str) -> str:
    """The text without what looks like a secret, and without the secrets in our environment variables."""
    text = _without_patterns(text)
    for value in _secret_values(tuple(os.environ.items())):
        text = text.replace(value, MASK)
    return text


def safe_line(text: object) -> str:
    """One line that can be shown or stored."""
    return printable(redact(str(text)))
