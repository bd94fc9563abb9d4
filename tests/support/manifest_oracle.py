"""Compares a PyTorchJob with the rendering of its imported recipe, without any of the importer's code.

python -m tests.support.manifest_oracle JOB.yaml ...
"""

import json
import re
import sys
from pathlib import Path

import yaml
from kubernetes.utils import parse_quantity

from trainlane import client
from trainlane.compat.manifest import convert
from trainlane.errors import InputError

_NETWORKS = "k8s.v1.cni.cncf.io/networks"
_ABSENT = object()


def _job_in(value):
    if isinstance(value, dict) and value.get("kind") == "PyTorchJob" and "spec" in value:
        return value
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(_job_in, inner)), None)


def _leaves(value, path):
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {item.get("name", index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {leaf: end for key, item in value.items() for leaf, end in _leaves(item, (*path, str(key))).items()}
    return {} if value in (None, []) else {path: value}


def _amount(text):
    try:
        return parse_quantity(text)
    except ValueError:
        return text


def _expanded(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda use: variables.get(use[1], use[0]) if use[1] else "$", text)


def _environment(entries):
    """What the kubelet makes of them. A value from elsewhere stands as its source."""
    found = {}
    for entry in entries or ():
        text = "" if entry.get("value") is None else str(entry["value"])
        text = _expanded(text, found)
        found[entry["name"]] = json.dumps(entry["valueFrom"], sort_keys=True) + text if "valueFrom" in entry else text
    return found


def _networks(text):
    if text.lstrip().startswith("["):
        return json.dumps(json.loads(text), sort_keys=True)
    parts = (re.fullmatch(r"\s*((?P<namespace>.*)/)?(?P<name>.*?)(@(?P<interface>.*))?", n) for n in text.split(","))
    return json.dumps([{key: v for key, v in part.groupdict().items() if v} for part in parts], sort_keys=True)


def _pod(template):
    template = json.loads(json.dumps(template))
    spec, annotations = template["spec"], (template.get("metadata") or {}).get("annotations") or {}
    if _NETWORKS in annotations:
        annotations[_NETWORKS] = _networks(annotations[_NETWORKS])
    own = spec["containers"].pop([item["name"] for item in spec["containers"]].index("pytorch"))
    own["env"] = _environment(own.get("env"))
    own["envFrom"] = {kind: {e[kind]["name"]: e} for e in own.get("envFrom") or () for kind in e if kind != "prefix"}
    resources = own["resources"] = own.get("resources") or {}
    limits, requests = (
        {n: _amount(a) for n, a in (resources.get(s) or {}).items() if a is not None} for s in ("limits", "requests")
    )
    requests = {name: amount for name, amount in (limits | requests).items() if amount or limits.get(name)}
    resources.update(limits={name: limits[name] for name in requests if name in limits}, requests=requests)
    volumes = {volume.pop("name"): volume for volume in spec.pop("volumes", None) or ()}
    mounts = {mount.pop("mountPath").rstrip("/"): mount for mount in own.pop("volumeMounts", None) or ()}
    used = {path: mount.pop("name") for path, mount in mounts.items()}
    for path, mount in mounts.items():
        mount.update({kind: source or "empty" for kind, source in volumes[used[path]].items()})
        mount["readOnly"] = mount.get("readOnly") or None
        if "emptyDir" in mount:
            mount["shared with"] = [other for other in sorted(used) if used[other] == used[path] and other != path]
        if "sizeLimit" in mount.get("emptyDir", ""):
            mount["emptyDir"] = mount["emptyDir"] | {"sizeLimit": _amount(mount["emptyDir"]["sizeLimit"])}
    own["volumeMounts"] = mounts
    spec["volumes"] = {name: {"name": name} for name in volumes if name not in used.values()}
    if "runAsNonRoot" in (spec.get("securityContext") or {}):
        inherited = {"runAsNonRoot": spec["securityContext"].pop("runAsNonRoot")}
        own["securityContext"] = inherited | (own.get("securityContext") or {})
    return _leaves(template, ("template",)) | _leaves(own, ())


def _parts(job):
    """The job's own fields, and each role's pod."""
    roles = job["spec"]["pytorchReplicaSpecs"]
    rest = job | {"spec": job["spec"] | {"pytorchReplicaSpecs": None}}
    for name, role in roles.items():
        rest[name] = {"replicas": 1, "restartPolicy": "OnFailure"} | role | {"template": None}
    return _leaves(rest, ()), {name: _pod(role["template"]) for name, role in roles.items() if "template" in role}


def _is_named(path, before, after, notes):
    """By its own path, or by that of a part which is missing as a whole on one side."""
    for length in range(len(path), 0, -1):
        part = path[:length]
        is_whole = length == len(path) or not all(any(p[:length] == part for p in side) for side in (before, after))
        name = re.escape(".".join(part))
        if is_whole and re.search(rf"(^|, |containers\.pytorch\.|Master's own ){name}(: |, |=)", notes, re.MULTILINE):
            return True
    if path[0] == "env":  # one that became a setting, or that the command sets
        return bool(re.search(rf"(^|, ){path[1]}( is now |(, \w+)*: set by the command)", notes, re.MULTILINE))
    return path[0] == "envFrom" and ".".join(path[:3]) in notes


def _unlisted(before, after, notes):
    values = ((path, before.get(path, _ABSENT), after.get(path, _ABSENT)) for path in before | after)
    return {path for path, old, new in values if old != new and not _is_named(path, before, after, notes)}


def _lost_options(pod, recipe, notes):
    """The command is always replaced, so a note on it says little. Each of its options must be kept or named."""
    variables = {path[1]: value for path, value in pod.items() if path[0] == "env"}
    words = [_expanded(str(word), variables) for name in ("command", "args") for word in pod.get((name,), ())]
    options = re.findall(r"(?<!\S)--\w[\w-]*", " ".join(words))
    kept = " ".join(map(str, yaml.safe_load(recipe).get("train", {}).get("script", ())))
    return {("command", option) for option in options if not re.search(rf"{option}(?![\w-])", f"{kept} {notes}")}


def silent_changes(text, imported):
    """The fields that differ and that no note names."""
    original = _job_in(list(yaml.safe_load_all(text)))
    (job, pods), (new_job, new_pods) = _parts(original), _parts(yaml.safe_load(client.render(imported.recipe)))
    of_master = "\n".join(note for note in imported.notes if note.startswith("the Master's own"))
    notes = "\n".join(note for note in imported.notes if note != of_master)
    silent = _unlisted(job, new_job, notes)
    if any(" around the job" in note for note in imported.notes):  # it hands these down
        silent -= {("metadata", "namespace"), ("metadata", "labels", "kueue.x-k8s.io/queue-name")} - job.keys()
    usual = pods.get("Worker") or pods["Master"]
    for new_pod in new_pods.values():
        silent |= _unlisted(usual, new_pod, notes)
    silent |= _lost_options(usual, imported.recipe, notes)
    silent |= _unlisted(pods.get("Master", usual), usual, of_master)
    return sorted(".".join(path) for path in silent)


def main(files):
    results = []
    for file in files:
        try:
            results.append(silent_changes(file.read_text(), convert(file)))
        except InputError as error:
            print(f"refused: {error}")
            continue
        if results[-1]:
            print(f"{file} changes silently: {', '.join(results[-1])}")
    print(f"{len(results)} of {len(files)} import, {sum(map(bool, results))} with a silent change")
    return any(results)


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]]))
