"""Every setting, with its type, default, limits and help. docs/settings.md is generated from this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import model_validator
from pydantic.fields import FieldInfo

from trainlane.settings.fields import IMAGE, TEXT, Digests, Names, Section, Size, setting


class Data(Section):
    # Where the data lies may change between runs. What it holds is compared by the dataset's digest.
    source: str = setting(
        "", "A folder, file, archive or URL; or `synthetic`, to measure a model without loading.", free=True
    )
    sha256: Digests = setting(
        "", "The source's checksum, or a mapping from file name to checksum for a folder.", free=True
    )
    mirrors: Names = setting([], "Addresses to try when the source fails.", free=True)
    format: Literal[
        "auto", "folders", "idx", "cifar10", "cifar100", "jsonl", "json", "csv", "parquet", "arrow", "text"
    ] = setting("auto", "How the source is laid out.", free=True)
    classes: list[str] = setting([], "Class names for a format that holds only numbers.", only=IMAGE)
    shard_size: Size = setting(10**9, "The size at which a new shard begins.", ge=1024)
    eval_fraction: float = setting(0.1, "The share held out when the source has no evaluation split.", gt=0, lt=1)
    max_samples: int | None = setting(None, "Train on at most this many samples, chosen at random.", ge=1)
    max_eval_samples: int | None = setting(None, "Evaluate on at most this many samples.", ge=1)
    seed: int = setting(0, "Seeds the shuffle in the shards, the held-out split and subsets.", ge=0)
    image_size: int | None = setting(
        None, "The side of the model's input. Unset: a small image's own size, else 224.", only=IMAGE, ge=4
    )
    augment: Literal["auto", "none", "flip", "crop", "crop-flip"] = setting(
        "auto",
        "`crop` pads and crops small images, and takes a random resized crop of large ones. "
        "`auto` is `crop-flip`, but `none` for small grey images.",
        only=IMAGE,
    )
    text_field: str = setting("", "The field that holds plain text. Unset: detected.", only=TEXT)
    prompt_field: str = setting("", "The field that holds the prompt. Unset: detected.", only=TEXT)
    response_field: str = setting("", "The field that holds the response. Unset: detected.", only=TEXT)
    chat_template: str = setting(
        "", "A Jinja chat template, or its file. Unset: the tokenizer's own.", only=TEXT, free=True
    )
    max_seq_length: int = setting(1024, "Tokens in one training sample.", only=TEXT, ge=8)
    packing: bool = setting(True, "Fill each training sample with several rows.", only=TEXT)


class Model(Section):
    name: str = setting("", "A torchvision classifier, `resnet8`, `resnet20`, `resnet56` or `mnist-cnn`.")
    weights: str = setting(
        "",
        "Starting weights: a file, a URL, or torchvision's name for them (`DEFAULT`).",
        only=IMAGE,
        free=True,
    )


class Train(Section):
    epochs: int = setting(1, "Passes over the training data.", ge=1, free=True)
    max_steps: int | None = setting(None, "Train for this many steps instead of `epochs`.", ge=1, free=True)
    batch_size: int = setting(64, "Samples that one process handles at a time.", ge=1, free=True)
    accumulation_steps: int = setting(1, "Batches that a process adds up for one step.", ge=1, free=True)
    global_batch_size: int | None = setting(
        None, "Samples in one step. Unset: batch size x accumulation x processes.", ge=1, free=True
    )
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The optimizer.")
    learning_rate: float = setting(1e-3, "The peak learning rate.", gt=0)
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "Weight decay. Biases and norms are exempt.", ge=0)
    schedule: Literal["cosine", "linear", "constant"] = setting("cosine", "The rate's course after warm-up.")
    warmup: float = setting(0.05, "Warm-up: a share of the run if under 1, else a number of steps.", ge=0)
    clip_norm: float | None = setting(None, "Clip the gradient to this norm.", gt=0)
    label_smoothing: float = setting(0.0, "Label smoothing in training.", only=IMAGE, ge=0, lt=1)
    seed: int = setting(0, "Seeds the weights, the sample order, augmentation and dropout.", ge=0, lt=2**63)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "`auto` is bf16 on a GPU that has it, else fp32."
    )
    channels_last: bool = setting(True, "Keep images and filters channels-last.", only=IMAGE, free=True)
    compile: bool = setting(False, "Use torch.compile.", free=True)
    workers: int | None = setting(
        None, "Loader threads for each process. Unset: follow the CPU quota.", ge=0, free=True
    )
    log_steps: int = setting(10, "Add a row to metrics.jsonl this often.", ge=1, free=True)
    eval_epochs: int = setting(1, "Evaluate after this many epochs; 0 for never.", ge=0, free=True)
    eval_steps: int = setting(0, "Evaluate after this many steps; 0 for never.", ge=0, free=True)
    save_epochs: int = setting(1, "Save after this many epochs; 0 for never.", ge=0, free=True)
    save_steps: int = setting(0, "Save after this many steps; 0 for never.", ge=0, free=True)
    save_minutes: float = setting(15, "Save after this many minutes; 0 for never.", ge=0, free=True)
    keep_checkpoints: int = setting(2, "Keep this many recent checkpoints, and the best.", ge=1, free=True)

    @model_validator(mode="after")
    def _one_way_to_the_global_batch(self) -> Self:
        if self.global_batch_size and self.accumulation_steps != 1:
            raise ValueError("set global_batch_size or accumulation_steps; each follows from the other")
        return self

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps or self.epochs * steps_per_epoch

    def global_batch(self, world_size: int) -> int:
        return self.global_batch_size or self.batch_size * self.accumulation_steps * world_size


class Cluster(Section):
    launcher: Literal["auto", "local"] = setting("auto", "What starts the nodes.")
    nodes: int = setting(1, "Nodes to train on.", ge=1, le=4096)
    procs_per_node: int | None = setting(
        None, "Processes on each node, one for each GPU. Unset: this machine's GPUs, else 1.", ge=1, le=256
    )
    accelerator: Literal["auto", "cpu", "nvidia", "amd"] = setting(
        "auto", "`auto` takes this machine's GPUs when there is one for each process."
    )
    image: str = setting("", "The container image. Unset: that of the pipeline's step.")
    volume: str = setting("", "The claim that holds the workspace. Unset: that of the pipeline's step.")
    env: dict[str, str] = setting({}, "Variables for the nodes.")
    max_restarts: int = setting(3, "Restarts after a crash, a lost node or a hang.", ge=0)
    start_seconds: int = setting(1800, "The time that nodes have to start, not counting a queue.", ge=1)
    grace_seconds: int = setting(120, "The time that nodes have to save after a stop signal.", ge=1)
    lease_seconds: int = setting(120, "Nodes save and stop when nobody has followed them this long.", ge=5)
    hang_seconds: int | None = setting(
        None, "Restart when a step takes this long. Unset: learnt from the run's pace.", ge=1
    )

    @property
    def world_size(self) -> int:
        return self.nodes * (self.procs_per_node or 1)


@dataclass(frozen=True)
class Entry:
    """One setting under its dotted key."""

    key: str
    value: Any
    field: FieldInfo
    only: str
    free: bool


class Settings(Section):
    task: Literal["image-classification", "causal-lm"] = setting(IMAGE, "What the model learns.")
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    cluster: Cluster = setting(Cluster(), "", free=True)

    def entries(self) -> Iterator[Entry]:
        """Every setting. Each takes on what its section declares."""
        for name, outer in Settings.model_fields.items():
            section = getattr(self, name)
            fields = type(section).model_fields if isinstance(section, Section) else {"": outer}
            for inner, field in fields.items():
                marks = [item.json_schema_extra for item in (field, outer)]
                only, free = (
                    next((mark[kind] for mark in marks if isinstance(mark, dict) and mark[kind]), "")
                    for kind in ("only", "free")
                )
                key, value = (f"{name}.{inner}", getattr(section, inner)) if inner else (name, section)
                yield Entry(key, value, field, str(only), bool(free))

    def replace(self, **sections: dict[str, Any]) -> Self:
        """A copy with some fields changed: `replace(train={"epochs": 2})`."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)
