"""A container's environment variables: as Kubernetes expands them, and as settings."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from trainlane.compat.manifest_fields import CONTAINER, Draft, Fields
from trainlane.launch.kubernetes.pod import WRITABLE
from trainlane.redaction import is_secret_variable
from trainlane.settings.sections.cluster import Cluster

_REFERENCE = re.compile(r"\$\$|\$\(([^)]{0,256})\)")
_RENDEZVOUS = re.compile(r"MASTER_(ADDR|PORT)|(NODE_|LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|PET_\w+")


def expanded(text: str, known: Mapping[str, str], draft: Draft) -> str:
    """Kubernetes replaces $(NAME) and $$ in values and commands. It leaves a name that it does not know."""
    return _REFERENCE.sub(lambda use: "$" if use[1] is None else draft.repeat(known.get(use[1], use[0]), use[0]), text)


class Variables:
    def __init__(self, container: Fields) -> None:
        self.values: dict[str, str] = {}  # as far as they can be expanded here
        self.known: dict[str, str] = {}  # those that may be filled in elsewhere: whole, and no credential
        self.deferred: dict[str, Fields] = {}  # those whose value only the pod will know
        self._container = container
        for entry in container.items("env"):
            name, text = entry.text("name"), entry.text("value")
            unknown = {use[1] for use in _REFERENCE.finditer(text) if use[1] and use[1] not in self.known}
            waits = any(other in self.values or "envFrom" in container for other in unknown)
            self.set(name, expanded(text, self.known, container.draft))
            if waits or entry.section("valueFrom").values:
                self.deferred[name] = entry
                self.known.pop(name, None)

    def set(self, name: str, value: str) -> None:
        self.deferred.pop(name, None)
        self.values[name] = self.known[name] = value
        if is_secret_variable(name, value):
            del self.known[name]

    def export(self, name: str, value: str) -> None:
        """For a variable that the command sets."""
        self.set(name, value)
        self._container.draft.exported[name] = value

    def carry(self, draft: Draft) -> None:
        sources = self._container.items("envFrom")
        secrets = [entry.section("secretRef").text("name") for entry in sources if _is_whole_secret(entry)]
        plain: dict[str, str] = {}
        patch: list[dict[str, Any]] = []
        left_out = {entry.text("name") for entry in self._container.items("env")} - self.values.keys()
        for name, value in self.values.items():
            entry = self.deferred.get(name)
            if reason := _obstacle(name, value, is_literal=not (entry and "valueFrom" in entry)):
                draft.explain((CONTAINER, "env", name), f"left out; {reason}")
                left_out.add(name)
            elif not entry:
                plain[name] = value
            elif secret := _namesake_secret(entry):
                secrets.append(secret)
                outcome = f"now from cluster.secrets, which makes a variable of every key of {secret}"
                draft.explain((CONTAINER, "env", name), outcome)
            elif entry.section("valueFrom").values:
                patch.append({"name": name, "valueFrom": entry.document("valueFrom", dict)})
            else:
                patch.append({"name": name, "value": entry.text("value")})
                if missing := [use[0] for use in _REFERENCE.finditer(value) if use[1] in left_out]:
                    draft.note(f"env.{name}: kept, but it refers to {', '.join(missing)}, which is left out")
        draft.put("cluster.env", plain)
        draft.put("cluster.secrets", list(dict.fromkeys(secrets)))
        if patch:
            draft.patch_container(env=patch)


def _is_whole_secret(source: Fields) -> bool:
    secret = source.section("secretRef")
    return "name" in secret and not source.text("prefix") and not secret.take("optional", bool, False)


def _namesake_secret(entry: Fields) -> str:
    """The secret that has the variable under its own name, unless a value of ours would outrank that."""
    name, secret = entry.text("name"), entry.section("valueFrom").section("secretKeyRef")
    is_plain = secret.text("key") == name and not secret.take("optional", bool, False) and name not in WRITABLE
    return secret.text("name") if is_plain else ""


def _obstacle(name: str, value: str, *, is_literal: bool) -> str:
    if _RENDEZVOUS.fullmatch(name):
        return "the operator and torchrun set their own"
    if is_literal and is_secret_variable(name, value):
        return "it looks like a credential. Name a secret that holds it in cluster.secrets"
    try:
        Cluster(env={name: value})
    except ValidationError as error:
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    return ""
