"""From a hand-written PyTorchJob to a recipe, with a list of all that then differs."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from trainlane import client, console
from trainlane.compat import manifest_changes, manifest_pod, manifest_program, manifest_volumes
from trainlane.compat.manifest_fields import JOB, POD, Draft, Fields, roles, templates, training_container
from trainlane.compat.manifest_file import QUEUE, find_job
from trainlane.compat.manifest_resources import Resources
from trainlane.errors import InputError
from trainlane.redaction import masked, safe_line
from trainlane.settings import dump, load
from trainlane.settings.sections.cluster import Cluster

_REPLICAS = (JOB, "spec", "pytorchReplicaSpecs")
_RUN = "NAME"  # stands for the run's name in the notes


@dataclass(frozen=True)
class Imported:
    recipe: str
    notes: list[str]


def _carry_metadata(job: Fields, template: Fields, draft: Draft) -> None:
    metadata = job.section("metadata")
    labels = metadata.texts("labels")
    queue = labels.get(QUEUE)
    labels |= template.section("metadata").texts("labels")
    draft.put("cluster.namespace", metadata.text("namespace"))
    draft.put("cluster.queue", queue or labels.get(QUEUE))
    draft.put("cluster.labels", {name: value for name, value in labels.items() if name != QUEUE})
    draft.explain((POD, "metadata", "labels", QUEUE), "now on the job alone, where Kueue reads it")
    for name in ("name", "generateName"):
        draft.explain((JOB, "metadata", name), "the job and its pods are named after the run")


def _carry_replicas(job: Fields, draft: Draft) -> None:
    spec = job.section("spec")
    policy, elastic = spec.section("runPolicy"), spec.section("elasticPolicy")
    nodes = draft.values["cluster.nodes"] = sum(role.take("replicas", int, 1) for role in roles(job).values())
    restarts = policy.take("backoffLimit", int, None)
    if restarts is None:
        restarts = elastic.take("maxRestarts", int, Cluster().max_restarts)
    draft.values["cluster.max_restarts"] = restarts
    draft.put("cluster.deadline_seconds", policy.take("activeDeadlineSeconds", int, None))
    restarting = f"after a failure Trainlane restarts the whole job, as often as cluster.max_restarts={restarts} allows"
    for role in ("Master", "Worker"):
        draft.explain((*_REPLICAS, role, "replicas"), f"now a Master and {console.count(nodes - 1, 'Worker')}")
        draft.explain((*_REPLICAS, role, "restartPolicy"), restarting)
    draft.explain((JOB, "spec", "runPolicy", "backoffLimit"), restarting)
    draft.explain((JOB, "spec", "elasticPolicy", "maxRestarts"), restarting)
    draft.explain((JOB, "spec", "elasticPolicy"), "left out; the number of nodes is fixed, and they meet at the Master")
    if restarts and all(role.text("restartPolicy") == "Never" for role in roles(job).values()):
        draft.note(f"the job was never restarted; now, {restarting}")


def _carry(job: Fields, draft: Draft) -> None:
    template = templates(job)[-1]
    container = training_container(template)
    resources = Resources(container)
    _carry_metadata(job, template, draft)
    _carry_replicas(job, draft)
    manifest_pod.carry(job, template, container, draft)
    manifest_volumes.carry(template.section("spec"), container, draft)
    manifest_program.carry(job.section("spec"), container, resources.gpus, draft)
    manifest_volumes.place_workspace(draft)
    resources.carry(draft)
    if draft.placeholders:
        draft.notes[:0] = [
            f"the file is a template, and has no numbers for {', '.join(dict.fromkeys(draft.placeholders))}: 1 stands "
            "in for replicas and GPUs, and others are left out. Fill it in, as with envsubst, and import it again"
        ]


def _recipe(draft: Draft) -> str:
    safe = {key: masked(value, key) for key, value in draft.values.items()}
    if secret := [key for key in safe if safe[key] != draft.values[key]]:
        draft.note(f"{', '.join(secret)}: a credential was left out; put it in a secret")
    return dump(load("{}", form=safe), brief=True)


def convert(path: Path) -> Imported:
    draft = Draft(str(path))
    job = find_job(path, draft)
    _carry(job, draft)
    try:
        recipe = _recipe(draft)
        rendered = yaml.safe_load(client.render(recipe, name=_RUN))
    except InputError as error:
        raise InputError(f"{path} asks for what no recipe can say:", *error.args) from None
    draft.notes += manifest_changes.notes(job.values, rendered, draft)
    try:
        client.render(recipe, {"cluster.launcher": "trainjob"}, name=_RUN)
    except InputError as error:
        draft.note(f"the recipe needs the training operator. {error}")
    notes = [safe_line(" ".join(note.split())) for note in draft.notes]
    head = [f"Imported from {' '.join(path.name.split())}.", "To check, or different from the manifest:"]
    comments = "".join(f"# {line}\n" for line in (*head, *(f"- {note}" for note in notes)))
    return Imported(yaml.reader.Reader.NON_PRINTABLE.sub("?", comments) + recipe, notes)
