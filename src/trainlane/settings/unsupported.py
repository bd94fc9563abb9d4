"""Kinds of training that people ask for and Trainlane does not do. They get that answer, and no spelling suggestion."""

import re

from trainlane.errors import InputError

_SCRIPT = "as train.script with data.kind=files, which keeps the launching, restarts and publishing"
_KINDS = (
    (
        r"multi-?labels?",
        "Multi-label classification",
        f"Train a classifier for each label, or run your own script {_SCRIPT}.",
    ),
    (
        r"detection|detect|segmentation|keypoints?|yolo\w*|\w*detr|\w*rcnn|retinanet|ssd(lite)?\d+|deeplab\w*",
        "Object detection or segmentation",
        f"Crop the objects and classify those, or run a detection library's script {_SCRIPT}.",
    ),
    (
        r"vlm|vision-(language|text)|multi-?modal|image-(text-)?to-text|(image-)?captioning|vqa|visual-question",
        "Vision-language training",
        f"task=causal-lm tunes a multimodal model on text alone. For images with text, run TRL's script {_SCRIPT}.",
    ),
    (
        r"rl|rlhf|rlvr|reinforce(ment)?|ppo|grpo|rloo|online-dpo",
        "Online reinforcement learning",
        f"Rank sampled answers and train on the pairs with task=dpo, or run TRL's script {_SCRIPT}.",
    ),
)


def refuse(asked: str) -> None:
    """Raise if a name that is not known here, such as a task's, a recipe's or a setting's, stands for one of them."""
    words = re.sub(r"[\W_]+", "-", asked[:200].lower())
    for pattern, kind, instead in _KINDS:
        if re.search(rf"\b({pattern})\b", words):
            raise InputError(f"{kind} is not supported ({asked[:100]!r}).", instead)
