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
_PASSWORD = re.compile(r"[^/:?#\[]*:(?!\d+[/?])[^@]*@(?:[^/?#@]*@)*(?!sha256:)")
_USER = re.compile(r"[^/?#]*@")
_TAKES_TOKEN_AS_USER = ("http://", "https://", "s3://", "hf://")
_PROXY = re.compile(r"(?:\w+://)?[^\s:/@]+:(\S+)@[\w.-]+(:\d+)?/?")  # it has no path, and needs no scheme

_SECRET_PARAMETER = re.compile(
    r"(?<![a-z])(sig|jwt|pwd|pass|otp|pat|sas|hmac|sid)(?![a-z])|signature|token(?!i[sz]e)|credential|secret|passw"
    r"|auth(?!or(?!i[sz]))|session|ticket|(?<![a-z])code$|key$",
    re.IGNORECASE,
)
_NEVER_NAMES_THE_FILE = re.compile(r"^$|sig|jwt|pwd|otp|hmac|token|credential|secret|passw|auth", re.IGNORECASE)
# These are not secret, but are new in each signing: by S3, GCS, OSS and CloudFront, and by Azure.
_OF_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-(?!version)[^=]*|key-pair-id|(aws|oss)accesskeyid|googleaccessid)=.*"
    r"|(expires?|expiry|exp)=\d{10,13}|policy=ey.*",
    re.IGNORECASE,
)
_OF_AZURE_SIGNING = re.compile(r"s(v|s|rt|p|e|t|pr|ip|r|i|dd|es|koid|ktid|kt|ke|ks|kv|aoid|uoid|cid)=.*")

_SERVICES = "HF|HUB|GH|GITHUB|GITLAB|WANDB|COMET|OPENAI|AWS|AZURE|STORAGE|SAS|API|ACCESS|AUTH|BEARER|SESSION|REFRESH"
_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|^TOKEN|(API|ACCESS|ACCOUNT|SECRET|PRIVATE)_?KEY(_ID|_BASE)?|SESSIONID|_PWD"
    rf"|(^|_)({_SERVICES})_?(KEY|TOKEN(_READ|_WRITE)?)|(DB|USER|ADMIN|PROXY|SMTP)_PASS)$"
)
# Training code has many of these, such as `label_key` and `pad_token`, so their value decides.
_DOUBTFUL_NAME = re.compile(r"(^|_)(KEY|TOKEN|PASS|PAT|JWT|SAS|AUTH|AUTHORIZATION|CREDENTIALS?)$")
_OPAQUE_VALUE = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[^./<>]{8,}|[^._/<>]{16,}|(?=.*[A-Z])(?=.*[a-z])[\w+/=]{32,}")
_SWITCH = re.compile(r"|true|false|yes|no|on|off|none|null|\d{1,3}|\d+\.\d+", re.IGNORECASE)
_REFERENCE = re.compile(r"\$([{(].*|\w+)|`.*|<.*>|(~|\.{0,2})/[^A-Z]*|(~|\.{0,2})/.*\.\w+")  # to a variable or a file

_PAIRS = [  # each has a name, and ends in its value
    re.compile(r"(?<![\w./-])([\w.-]{1,64})=[\"']?([^\s\"';&,)]+)"),
    re.compile(r"(?<!\S)(--[\w-]{1,64}) +[\"']?(?!-)([^\s\"';&]{8,})"),  # a shorter word may be prose
    re.compile(r"[\"']([\w.-]{1,64})[\"']: ?[\"']([^\"']+)"),
]
_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*|sha256~[\w-]{40,})"
    r"|(?<=Bearer )[\w.~+/-]{12,}=*|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)


def _is_secret_parameter(name: str, value: str) -> bool:
    inner = unquote(value)  # it may be a signed URL itself
    return bool(_SECRET_PARAMETER.search(name)) or (inner != value and redact_url(inner) != inner)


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
        items = [item.partition("=") for item in text.split("&") if item]
        if found := {name: value for name, equals, value in items if equals and _is_secret_parameter(name, value)}:
            is_azure = "sig" in found and any(name == "sv" for name, _, _ in items)
            rest_of_it = ("".join(item) for item in items if item[0] not in found)
            text = "&".join(
                item
                for item in rest_of_it
                if not _OF_SIGNING.fullmatch(item) and not (is_azure and _OF_AZURE_SIGNING.fullmatch(item))
            )
        path += mark + text if text else ""
        secrets |= found
    return (scheme + path if secrets else address), secrets


def redact_url(address: str) -> str:
    """The address without a password or a signature. Any other text comes back as it is."""
    return _split(address)[0] if _URL.match(address) else address


def url_identity(address: str) -> str:
    """What a URL names, however it is signed. A `key` may be a secret or the file's name, so its hash counts."""
    safe, secrets = _split(address)
    unclear = sorted(item for item in secrets.items() if not _NEVER_NAMES_THE_FILE.search(item[0]))
    return f"{safe} {hashlib.sha256(ascii(unclear).encode()).hexdigest()[:16]}" if unclear else safe


def signed_forms(address: str) -> list[str]:
    """The URLs in `SIGNED_URLS` that an address stands for. It may also leave out their whole query."""
    address, known = address.replace(" ", "%20"), os.environ.get(SIGNED_URLS, "").split()
    exact = [signed for signed in known if redact_url(signed) == address]
    return exact or [signed for signed in known if redact_url(signed).partition("?")[0] == address]


def _is_credential(name: str, value: str) -> bool:
    """Whether a value under this name is one, if it is taken literally."""
    name = re.sub(r"[.-]", "_", name.lstrip("-").upper())
    if "PROXY" in name and _PROXY.fullmatch(value):
        return True
    if _SECRET_NAME.search(name):
        return not _SWITCH.fullmatch(value)
    return bool(_DOUBTFUL_NAME.search(name) and _OPAQUE_VALUE.fullmatch(value) and not _REFERENCE.fullmatch(value))


def _is_secret_pair(name: str, value: str) -> bool:
    """For a command line or a log, where a value may only refer to the secret. Our `data.secret` always does."""
    is_ours = name in ("secret", "data.secret", "model.secret", "gate.secret")
    return not is_ours and not _REFERENCE.fullmatch(value) and _is_credential(name, value)


def _without_patterns(text: str) -> str:
    def hidden(pair: re.Match[str]) -> str:
        return pair[0].removesuffix(pair[2]) + MASK if _is_secret_pair(pair[1], pair[2]) else pair[0]

    text = _URL.sub(lambda url: _split(url[0])[0], text)
    for pattern in _PAIRS:
        text = pattern.sub(hidden, text)
    return _TOKEN.sub(MASK, text)


def is_secret_variable(name: str, value: str) -> bool:
    return _is_credential(name, value) or masked(value) != value


def masked(value: Any, key: str = "") -> Any:
    """A setting's value, or a mapping of them, without what looks like a secret."""
    if isinstance(value, str):
        return _without_patterns(redact_url(value))
    if isinstance(value, list):
        options = [item if str(item).startswith("--") and "=" not in item else "" for item in value]
        return [
            MASK if not str(item).startswith("-") and _is_secret_pair(option, str(item)) else masked(item)
            for option, item in zip(["", *options], value, strict=False)
        ]
    if not isinstance(value, dict):
        return value
    if key.rpartition(".")[2] == "env":
        return {name: MASK if is_secret_variable(str(name), str(text)) else text for name, text in value.items()}
    if value.keys() == {"name", "value"} and is_secret_variable(str(value["name"]), str(value["value"])):  # of a pod
        return value | {"value": MASK}
    return {
        name: MASK if isinstance(item, str) and _is_secret_field(str(name), item) else masked(item, str(name))
        for name, item in value.items()
    }


def _is_secret_field(name: str, value: str) -> bool:
    """In a pod's template, a `key` or a `...secret` names something."""
    return not re.search(r"^key$|secret$|[./]", name, re.IGNORECASE) and _is_secret_pair(name, value)


def secret_env() -> dict[str, str]:
    variables: dict[str, str] = json.loads(os.environ.get(SECRET_ENV) or "{}")
    return variables


@functools.lru_cache(maxsize=4)
def _secret_values(environment: tuple[tuple[str, str], ...]) -> list[str]:
    values = set()
    for name, value in (*environment, *secret_env().items()):
        if "PROXY" in name.upper() and (proxy := _PROXY.fullmatch(value)):
            values.add(proxy[1])
        elif _is_credential(name, value) and not name.upper().endswith("_ID"):  # a key's id is often a plain word
            values.add(value)
        for url in _URL.finditer(value):
            values.update(secret for key, secret in _split(url[0])[1].items() if _NEVER_NAMES_THE_FILE.search(key))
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
