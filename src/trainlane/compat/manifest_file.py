"""Finds the PyTorchJob in a file: alone, among other objects, or inside one such as an AppWrapper."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.data.io.streams import encoding_of
from trainlane.errors import InputError
from trainlane.settings.text import MAX_BYTES, parse_documents

QUEUE = "kueue.x-k8s.io/queue-name"

_Object = dict[str, Any]


def _documents(path: Path) -> list[_Object]:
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
    try:
        parsed = parse_documents(text, str(path))
    except InputError as error:
        if not re.search(r"\{\{|\{%", text):
            raise
        raise InputError(*error.args, "If it is a Helm or Jinja template, import what that renders.") from None
    documents: list[Any] = []
    for document in parsed:
        items = document.get("items") if isinstance(document, dict) else document
        documents += items if isinstance(items, list) else [document]
    return [document for document in documents if isinstance(document, dict)]


def _wrapped(value: Any) -> Iterator[_Object]:
    """The whole objects within a value. A reference to one has a kind too, but no metadata or spec."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, dict) and "kind" in item and item.keys() & {"metadata", "spec"}:
            yield item
        else:
            yield from _wrapped(item)


def _title(thing: _Object) -> str:
    name = metadata.get("name") if isinstance(metadata := thing.get("metadata"), dict) else None
    return f"{thing.get('kind') or 'document without a kind'} {name or ''}".strip()[:200]


def _unwrap(job: Fields, wrapper: Fields, draft: Draft) -> None:
    outer, metadata = wrapper.section("metadata"), job.section("metadata")
    inherited: _Object = {}
    if namespace := outer.text("namespace"):
        inherited["namespace"] = metadata.text("namespace") or namespace
    if queue := outer.texts("labels").get(QUEUE):
        inherited["labels"] = metadata.texts("labels") | {QUEUE: queue}
    job.values["metadata"] = metadata.values | inherited
    kept = " and ".join("queue" if name == "labels" else name for name in inherited)
    draft.note(
        f"the {_title(wrapper.values)} around the job: left out, with all its own fields"
        + (f" but its {kept}" if kept else "; if the job needs a queue, set cluster.queue")
    )


def find_job(path: Path, draft: Draft) -> Fields:
    documents = _documents(path)
    things = [(thing, document) for document in documents for thing in (document, *_wrapped(document))]
    jobs = [pair for pair in things if pair[0].get("kind") == "PyTorchJob"]
    if len(jobs) != 1:
        titles = ", ".join(_title(thing) for thing, _ in (jobs or things)[:20])
        advice = " Put each in a file of its own." if jobs else ""
        raise InputError(f"{path} should hold exactly one PyTorchJob, and it holds {titles or 'nothing'}.{advice}")
    ((found, document),) = jobs
    job = Fields(found, "", draft)
    if document is not found:
        _unwrap(job, Fields(document, "", draft), draft)
    if others := [_title(thing) for thing, _ in things if thing is not found and thing is not document]:
        draft.note(f"the file's {', '.join(others)}: left out; apply yourself what the job needs")
    return job
