"""Why ranks waited for their batches, and what to change: samples are first read, and then decoded."""

import contextlib
import json
import math
import statistics
from typing import TYPE_CHECKING

from trainlane import console
from trainlane.report import speed
from trainlane.workspace import RunFolder
from trainlane.workspace.observations import CACHE_VARIABLE, Observations

if TYPE_CHECKING:
    from trainlane.report.facts import Facts

_CROP_MARGIN = 400 / 224  # of a photo's longer side over the model's input, which leaves random crops their detail
_WORTH_SHRINKING = 1.25  # times the longer side that would do
_LEAST_SIDE = 160  # much less, and they would be prepared as small images, which are cropped otherwise
_USUAL_SIZE = 224


def _image_size(facts: "Facts") -> int:
    for name in ("trainlane.json", "config.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return int(max(json.loads((facts.model / name).read_bytes())["preprocessing"]["size"]))
    return int(facts.settings.get("data.image_size") or _USUAL_SIZE)


def _has_photos(facts: "Facts") -> bool:
    return facts.manifest is not None and facts.manifest.details.get("raw") is False


def _shrinking(facts: "Facts") -> list[str]:
    if not facts.manifest or not _has_photos(facts):
        return []
    size = _image_size(facts)
    side = max(16 * math.ceil(round(size * _CROP_MARGIN) / 16), _LEAST_SIDE)
    longest = min(facts.manifest.details.get("longest_side", 0), facts.settings.get("data.max_side") or math.inf)
    if longest <= side * _WORTH_SHRINKING:
        return []
    return [f"set data.max_side={side} in a new run, as the model sees {size} px of images of up to {longest:,}"]


def _of_reading(facts: "Facts") -> speed.Cause:
    reads = [split.reads for split in facts.splits]
    states = {each.cache for each in reads}
    faster, needed = "put the data on a faster volume", "the dataset"
    if facts.manifest and "train" in facts.manifest.splits:
        needed = console.size(facts.manifest.splits["train"].bytes)
    elsewhere = f"name a local disk with room for {needed} in cluster.env.{CACHE_VARIABLE}"
    if facts.settings.get("cluster.env", {}).get(CACHE_VARIABLE):
        elsewhere = f"give {CACHE_VARIABLE} a folder on another local disk, with room for {needed}"
    if "off" in states:
        why, changes = "from the volume, as the shard cache is off", [f"unset {CACHE_VARIABLE}", faster]
    elif "no disk" in states:
        why, changes = "from the volume, as a node has no local disk for its shard cache", [elsewhere, faster]
    elif "full" in states:
        why, changes = "from the volume, as a node's shard cache ran out of room", [elsewhere, faster]
    elif "failed" in states:
        why, changes = "from the volume, as a node's shard cache failed", [elsewhere, faster]
    elif "on" not in states:
        why, changes = "from storage", ["put the data on faster storage"]
    elif sum(each.volume_bytes for each in reads) * 4 > sum(each.cache_bytes for each in reads):
        why, changes = "from the volume while the shard cache filled", [faster]
    else:
        why, changes = "from the shard cache", [f"give {CACHE_VARIABLE} a folder on a faster local disk"]
    return speed.Cause(f"reading {why}", [*_shrinking(facts), *changes])


def _of_decoding(facts: "Facts") -> speed.Cause:
    settings, changes = facts.settings, _shrinking(facts)
    is_local = facts.trainings[-1].launcher == "local"
    threads = min(split.loader_threads or 0 for split in facts.splits)
    cores = min((survey.cores for survey in facts.surveys), default=0)
    sharers = len(facts.splits) if is_local else settings.get("cluster.procs_per_node") or 1
    if threads < (free := int(cores / sharers) - 1):
        changes.append(f"raise train.workers from {threads} to {free}")
    if is_local:
        changes.append("use a machine with more cores")
    else:
        changes.append(
            "raise cluster.cpus" + (f" above {settings['cluster.cpus']:g}" if settings.get("cluster.cpus") else "")
        )
        if settings.get("train.workers") is not None and threads >= free:
            changes[-1] += " and train.workers with it"
    on_nvidia = all("NVIDIA" in split.device or "Tesla" in split.device for split in facts.splits)
    if on_nvidia and _has_photos(facts) and settings.get("data.decoder") != "gpu":
        changes.append("set data.decoder=gpu if the images are JPEGs")
    return speed.Cause("decoding", changes)


def cause(facts: "Facts") -> speed.Cause | None:
    """None for a run of a release that did not time reading."""
    timed = [split for split in facts.splits if split.reading_share is not None]
    waits = [speed.per_step(split, "data") for split in timed]
    if not sum(waits):
        return None
    reading = statistics.fmean([split.reading_share or 0 for split in timed], waits)
    return _of_reading(facts) if reading >= 0.5 else _of_decoding(facts)


def note_if_limiting(run: RunFolder) -> None:
    """One line, after training."""
    with contextlib.suppress(Exception):  # no advice is worth a failed run
        last = [attempt for attempt in run.state().attempts if attempt.stage == "train"][-1]
        splits = [split for split in Observations(run.attempt(last.name)).splits() if split.steps >= speed.FEW_STEPS]
        if splits and (share := speed.data_share(splits)) >= speed.LIMITING:
            from trainlane.report.facts import Facts  # slow to import, and seldom needed

            if found := cause(Facts(run)):
                console.note(
                    f"the input limited speed: ranks waited {share:.0%} of each step, mostly for {found.what}; "
                    + found.remedy
                )
