"""From a hand-written PyTorchJob to a recipe, with a list of what that leaves behind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainlane.compat import manifest_pod, manifest_program
from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.data.io.streams import encoding_of
from trainlane.errors import InputError
from trainlane.redaction import masked, safe_line
from trainlane.settings import dump, load
from trainlane.settings.text import MAX_BYTES, parse_documents, typed

_OURS_DO_IT = ("cleanPodPolicy", "ttlSecondsAfterFinished", "suspend")
_SHOWN_PATH = 200  # characters
_QUEUE = "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True)
class Imported:
    recipe: str
    notes: list[str]


def _documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than 1 MiB. Put the PyTorchJob in a file of its own.")
        text = content.decode(encoding_of(content))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"{path} is not a file. Name the YAML file of a PyTorchJob.") from None
    except UnicodeError:
        raise InputError(f"{path} is not YAML text. Save it as UTF-8.") from None
    documents: list[Any] = []
    for document in map(typed, parse_documents(text, str(path))):
        is_list = isinstance(document, dict) and isinstance(document.get("items"), list)
        documents += document["items"] if is_list else [document]
    return [document for document in documents if isinstance(document, dict)]


def _job(path: Path, draft: Draft) -> Fields:
    documents = _documents(path)
    jobs = [document for document in documents if document.get("kind") == "PyTorchJob"]
    if len(jobs) != 1:
        kinds = ", ".join(str(document.get("kind", "something without a kind")) for document in documents)
        raise InputError(f"{path} should hold exactly one PyTorchJob, and it holds {kinds or 'nothing'}.")
    for other in (document for document in documents if document is not jobs[0]):
        draft.note(f"the file's {other.get('kind', 'other document')}: apply it yourself")
    return Fields(jobs[0], "", str(path))


def _differences(one: Any, other: Any, path: str = "") -> list[str]:
    if (
        isinstance(one, list)
        and isinstance(other, list)
        and all(isinstance(i, dict) and "name" in i for i in one + other)
    ):
        one, other = ({item["name"]: item for item in items} for items in (one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        pairs = ((one.get(key), other.get(key), f"{path}.{key}"[:_SHOWN_PATH]) for key in one | other)
        return [difference for pair in pairs for difference in _differences(*pair)]
    return [] if one == other else [path.lstrip(".")]


def _template(spec: Fields, draft: Draft) -> Fields:
    """All our nodes are alike. The Worker's template is taken, since a Master is sometimes given less."""
    specs = spec.section("pytorchReplicaSpecs")
    roles = [specs.section(role) for role in ("Master", "Worker") if role in specs]
    counts = [role.take("replicas", int, 1) for role in roles]
    templates = [role.section("template") for role, count in zip(roles, counts, strict=True) if count]
    if not templates:
        raise InputError(f"{spec.origin} has no Master or Worker replicas under spec.pytorchReplicaSpecs.")
    draft.values["cluster.nodes"] = sum(counts)
    for role in roles:
        role.skip("restartPolicy")
    if len(templates) == 2:
        if differences := _differences(templates[0].values, templates[1].values):
            draft.note(f"the Master's own {', '.join(differences)}: all nodes get the Worker's")
        templates[0].skip(*templates[0].values)
    return templates[-1]


def _run_policy(policy: Fields, draft: Draft) -> None:
    draft.put("cluster.max_restarts", policy.take("backoffLimit", int, None))
    draft.put("cluster.deadline_seconds", policy.take("activeDeadlineSeconds", int, None))
    policy.skip(*_OURS_DO_IT)


def convert(path: Path) -> Imported:
    draft = Draft(str(path))
    job = _job(path, draft)
    job.skip("apiVersion", "kind", "status")
    metadata, spec = job.section("metadata"), job.section("spec")
    template = _template(spec, draft)
    labels = metadata.texts("labels") | template.section("metadata").texts("labels")
    draft.put("cluster.namespace", metadata.text("namespace"))
    draft.put("cluster.queue", labels.pop(_QUEUE, ""))
    draft.put("cluster.labels", labels)
    metadata.skip("name", "generateName", "uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
    _run_policy(spec.section("runPolicy"), draft)
    container = manifest_pod.carry(template, draft)
    if (processes := spec.text("nprocPerNode")).isdigit():
        draft.values["cluster.procs_per_node"] = processes
    manifest_program.carry(container, draft)
    manifest_pod.carry_resources(container.section("resources"), draft)
    for name in job.unread():
        draft.note(f"{name}: no setting stands for it" + ("; cluster.pod_patch can" if ".template." in name else ""))
    try:
        settings = load("{}", form=draft.values)
    except InputError as error:
        raise InputError(f"{path} asks for what no recipe can say:", *error.args) from None
    safe = {key: masked(value, key) for key, value in draft.values.items()}
    if secret := [key for key in safe if safe[key] != draft.values[key]]:
        draft.note(f"{', '.join(secret)}: a credential was left out; put it in a secret")
        settings = load("{}", form=safe)
    notes = [safe_line(" ".join(note.split())) for note in draft.notes]
    head = [f"Imported from {' '.join(path.name.split())}.", *(["To check, or not carried over:"] if notes else [])]
    comments = "".join(f"# {line}\n" for line in (*head, *(f"- {note}" for note in notes)))
    return Imported(yaml.reader.Reader.NON_PRINTABLE.sub("?", comments) + dump(settings, brief=True), notes)
