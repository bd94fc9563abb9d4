"""Keeps secrets out of the settings, which are stored and shown.

Settings hold a signed URL without its signature, and leave out a secret variable. Both travel in environment variables.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping

from trainlane import redaction
from trainlane.errors import InputError
from trainlane.redaction import SECRET_ENV, SIGNED_URLS, signed_forms, url_identity
from trainlane.redaction import redact_url as redact
from trainlane.settings import Settings

_ADVICE = {
    "s3://": "Give it without, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "hf://": "Give it without, and set HF_TOKEN",
}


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
    found = signed_forms(address)
    if len(set(map(url_identity, found))) > 1:
        raise InputError(
            f"{address} stands for {len(found)} different signed URLs. Give it with the parameters that name the file. "
            "If only secret ones do, download one of the files yourself."
        )
    return found[0] if found else address


def _refuse_the_rest(settings: Settings) -> None:
    for entry in settings.entries():
        if entry.key != "data.chat_template" and (safe := redaction.masked(entry.value)) != entry.value:
            shown = " ".join(map(str, safe)) if isinstance(safe, list) else str(safe)
            start = max(shown.find(redaction.MASK) - 60, 0)
            advice = _ADVICE.get(str(entry.value)[:5], "Have it read from an environment variable instead")
            raise InputError(
                f"{entry.key} holds what looks like a credential ({shown[start : start + 100]}), and settings are "
                f"stored in the open. {advice}. "
                "On Kubernetes, put that in a secret, and name it in data.secret, model.secret or cluster.secrets."
            )


def _split(settings: Settings) -> tuple[Settings, list[str], dict[str, str]]:
    signed: list[str] = []

    def unsigned(address: str) -> str:
        if not address.startswith(("http://", "https://")) or redact(address) == address:
            return address
        signed.append(address.replace(" ", "%20"))
        return redact(address)

    def in_argument(word: str) -> str:
        option, equals, value = word.partition("=")
        return option + equals + unsigned(value) if "://" not in option else unsigned(word)

    data, model, env = settings.data, settings.model, settings.cluster.env
    hidden = {name: value for name, value in env.items() if redaction.is_secret_variable(name, value)}
    safe = settings.replace(
        data={
            "source": unsigned(data.source),
            "mix": [part.model_copy(update={"source": unsigned(part.source)}) for part in data.mix],
            "eval_source": unsigned(data.eval_source),
            "mirrors": list(map(unsigned, data.mirrors)),
        },
        model={"name": unsigned(model.name), "weights": unsigned(model.weights), "adapter": unsigned(model.adapter)},
        train={"script": list(map(in_argument, settings.train.script))},
        cluster={"env": {name: value for name, value in env.items() if name not in hidden}},
    )
    _refuse_the_rest(safe)
    return safe, signed, hidden


def _refuse_variables(hidden: Mapping[str, str]) -> None:
    for name in hidden:
        raise InputError(
            f"cluster.env: {name} looks like a credential, and a job's manifest is stored in the open. "
            "Put it in a secret, and name that in cluster.secrets."
        )


def separate(settings: Settings, *, is_on_node: bool = False) -> tuple[Settings, dict[str, str]]:
    """Settings that are safe to store, and the environment variables that carry the rest to the steps and nodes."""
    safe, signed, hidden = _split(settings)
    if settings.cluster.on_kubernetes and not is_on_node:  # pods inherit nothing from us
        _refuse_variables(hidden)
        if safe.train.script != settings.train.script:
            _refuse_the_rest(safe.replace(train={"script": settings.train.script}))
    given = set(map(redact, signed))
    known = [address for address in os.environ.get(SIGNED_URLS, "").split() if redact(address) not in given]
    variables = {SIGNED_URLS: " ".join([*signed, *known])} if signed else {}
    return safe, variables | ({SECRET_ENV: json.dumps(hidden)} if hidden else {})


def refuse_secrets(settings: Settings) -> None:
    """For settings that travel as a pipeline's parameters, which anyone who sees the run can read."""
    _, signed, hidden = _split(settings)
    _refuse_variables(hidden)
    if signed:
        raise InputError(
            f"The address {redact(signed[0])} is given with a signature or a password. Give it as it stands here, "
            f"and put the whole URL under the key {SIGNED_URLS} of the secret that data.secret, model.secret or, "
            "for a script, cluster.secrets names."
        )
