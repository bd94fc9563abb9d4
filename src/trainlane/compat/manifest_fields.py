"""A manifest's fields, read with their types checked, and the recipe that is made of them."""

import re
from dataclasses import dataclass, field
from typing import Any

from trainlane.errors import InputError
from trainlane.settings.text import MAX_BYTES, typed

# A field's path. It starts with JOB, with POD for the pod's template, or with CONTAINER for the one that trains.
Place = tuple[str, ...]
JOB, POD, CONTAINER = "job", "template", "container"

CONTAINER_NAME = "pytorch"  # the operator requires it
_KINDS = {dict: "a mapping", list: "a list", int: "a whole number", bool: "true or false"}
_PLACEHOLDER = re.compile(r"\$\w+|\$\{.*\}|<[\w -]+>")


@dataclass
class Draft:
    """The recipe so far, under dotted keys."""

    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    outcomes: dict[Place, str] = field(default_factory=dict)
    exported: dict[str, str] = field(default_factory=dict)  # the variables that the command sets, beyond `env`
    placeholders: list[str] = field(default_factory=list)
    pvc_mount: tuple[str, str] | None = None  # where the job saw the workspace's PVC, and which folder of it
    repeated: int = 0  # characters

    def repeat(self, text: str, what: str) -> str:
        """Count a text that the manifest refers to. Like aliases, references can multiply it without limit."""
        self.repeated += len(text)
        if self.repeated > MAX_BYTES:
            raise InputError(
                f"{self.origin}: with {what[:100]}, references to variables and volumes add over {MAX_BYTES:,} "
                "characters, which is the limit. Use fewer of them, or shorter values."
            )
        return text

    def put(self, key: str, value: Any) -> None:
        if value not in (None, "", [], {}):
            self.values[key] = value

    def note(self, text: str) -> None:
        self.notes.append(text)

    def explain(self, place: Place, outcome: str) -> None:
        """What to say if the rendered job differs here. A difference is listed whether or not it is explained.

        An empty outcome is for what a note has said already.
        """
        self.outcomes[place] = outcome

    def is_placeholder(self, value: Any) -> bool:
        """For a field that needs a number, which a template leaves for envsubst or the reader to fill in."""
        if found := isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value)):
            self.placeholders.append(value)
        return found

    def patch_pod(self, **fields: Any) -> None:
        self.values.setdefault("cluster.pod_patch", {"spec": {}})["spec"].update(fields)

    def patch_container(self, **fields: Any) -> None:
        self.patch_pod()
        self.values["cluster.pod_patch"]["spec"].setdefault("containers", [{"name": CONTAINER_NAME}])[0].update(fields)


class Fields:
    """Scalars are text as it was written, so that an argument such as 1.10 stays what it is."""

    def __init__(self, values: Any, path: str, draft: Draft) -> None:
        if not isinstance(values, dict):
            raise InputError(f"{draft.origin}: {path} should be a mapping.")
        self.values, self.path, self.draft = values, path, draft

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def _place(self, name: str) -> str:
        return f"{self.path}.{name}".lstrip(".")

    def _text(self, value: Any, name: str) -> str:
        if isinstance(value, dict | list):
            raise InputError(f"{self.draft.origin}: {self._place(name)} should be text. Put quotes around it.")
        return "" if value is None else str(value)

    def take(self, name: str, kind: type, default: Any) -> Any:
        value = typed(self.values.get(name)) if kind in (int, bool) else self.values.get(name)
        if value is None or (kind is int and self.draft.is_placeholder(value)):
            return default
        if type(value) is not kind:
            raise InputError(f"{self.draft.origin}: {self._place(name)} should be {_KINDS[kind]}.")
        return value

    def text(self, name: str) -> str:
        return self._text(self.values.get(name), name)

    def texts(self, name: str) -> dict[str, str]:
        return {key: self._text(value, f"{name}.{key}") for key, value in self.take(name, dict, {}).items()}

    def words(self, name: str) -> list[str]:
        return [self._text(value, f"{name}[{index}]") for index, value in enumerate(self.take(name, list, []))]

    def section(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), self._place(name), self.draft)

    def items(self, name: str) -> list["Fields"]:
        listed = enumerate(self.take(name, list, []))
        return [Fields(item, f"{self._place(name)}[{index}]", self.draft) for index, item in listed]

    def document(self, name: str, kind: type) -> Any:
        """A part that is passed on as it is."""
        return typed(self.take(name, kind, kind()))

    def without(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in names}


def roles(job: Fields) -> dict[str, Fields]:
    """The Master and the Worker. The operator takes their names in any case."""
    specs = job.section("spec").section("pytorchReplicaSpecs")
    names = {name.capitalize(): name for name in specs.values if name in specs}
    return {role: specs.section(names[role]) for role in ("Master", "Worker") if role in names}


def templates(job: Fields) -> list[Fields]:
    """Those that have pods. All our nodes get the last, the Worker's, since a Master is sometimes given less."""
    found = [role.section("template") for role in roles(job).values() if role.take("replicas", int, 1)]
    if not found:
        raise InputError(f"{job.draft.origin} has no Master or Worker replicas under spec.pytorchReplicaSpecs.")
    return found


def training_container(template: Fields) -> Fields:
    spec = template.section("spec")
    if not (containers := spec.items("containers")):
        raise InputError(f"{spec.draft.origin}: {spec.path} has no containers.")
    return next((item for item in containers if item.text("name") == CONTAINER_NAME), containers[0])
