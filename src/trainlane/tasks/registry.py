"""The built-in tasks by name. Nothing else names their directories."""

import dataclasses
import importlib

from trainlane.tasks.spec import TaskSpec

TASKS = {  # each module has a `SPEC`
    "image-classification": "trainlane.tasks.image_classification.spec",
    "causal-lm": "trainlane.tasks.causal_lm.spec",
    "dpo": "trainlane.tasks.dpo.spec",
}

DEFAULT_TASK = "image-classification"
# A user's own code gets its data, settings and starting weights as this task of the same modality would.
TASK_OF_MODALITY = {"images": DEFAULT_TASK, "text": "causal-lm"}


def builtin(name: str) -> TaskSpec | None:
    return importlib.import_module(TASKS[name]).SPEC if name in TASKS else None


def spec_for(task: str, data_kind: str = "auto", *, has_script: bool = False) -> TaskSpec:
    """The spec of a run with these values of `task` and `data.kind`."""
    named = builtin(task)
    if named and not has_script and data_kind in ("auto", named.modality):
        return named
    modality = data_kind if data_kind != "auto" else named.modality if named else "images"
    like = builtin(TASK_OF_MODALITY.get(modality, DEFAULT_TASK))
    assert like
    return dataclasses.replace(
        like,
        modality="files" if modality == "files" else like.modality,
        trainer=task,
        preparation_module="trainlane.tasks.files" if modality == "files" else like.preparation_module,
        metrics={},
        defaults=lambda given: like.defaults(given) | (named or like).defaults(given),
        can_predict=task.startswith("trainlane.") and not has_script,  # the drop-in's variant of a built-in task
        served="",
        verifier="",
        card_metadata=named.card_metadata if named else lambda settings: {},
    )
