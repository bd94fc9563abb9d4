"""How the model is trained."""

import shlex
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, ValidationError, WrapValidator, model_validator

from trainlane.settings.fields import IMAGE, TEXT, Names, Section, setting


def _words(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("has a quote that is not closed") from None


def _switch(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:  # it has a line for each type
        raise ValueError("should be true, false or auto") from None


def _class_weights(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate({str(name): value[name] for name in value} if isinstance(value, dict) else value)
    except ValidationError:
        raise ValueError("should be balanced, or a mapping from class names to weights above 0") from None


ClassWeights = Annotated[Literal["balanced"] | dict[str, PositiveFloat], WrapValidator(_class_weights)]


class Train(Section):
    epochs: int = setting(
        1, "Passes over the training data.", ge=1, free=True, old="--num_train_epochs NUM_TRAIN_EPOCHS"
    )
    max_steps: int | None = setting(None, "Train for this many steps instead of `epochs`.", ge=1, free=True)
    batch_size: int = setting(
        64,
        "The micro-batch: samples that one process handles at a time. For text, 1 by default.",
        ge=1,
        free=True,
        old="--batch_size BATCH_SIZE PER_DEVICE_TRAIN_BATCH_SIZE",
    )
    accumulation_steps: int = setting(
        1, "Micro-batches that a process adds up for one step.", ge=1, free=True, old="--gradient_accumulation_steps"
    )
    global_batch_size: int | None = setting(
        None, "Samples in one step. Unset: batch size x accumulation x processes.", ge=1, free=True
    )
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The optimizer.")
    learning_rate: float = setting(
        1e-3,
        "The peak learning rate. For `causal-lm`, 2e-4 by default, and 2e-5 with `full`; for `dpo`, 2e-5 and 1e-6.",
        gt=0,
        old="--learning_rate LEARNING_RATE",
    )
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "Weight decay. Biases and norms are exempt.", ge=0, old="--weight_decay")
    schedule: Literal["cosine", "linear", "constant"] = setting(
        "cosine", "The rate's course after warm-up.", old="--lr_scheduler_type LR_SCHEDULER_TYPE"
    )
    warmup: float = setting(0.05, "Warm-up: a share of the run if under 1, else a number of steps.", ge=0)
    clip_norm: float | None = setting(None, "Clip the gradient to this norm.", gt=0)
    label_smoothing: float = setting(0.0, "Label smoothing in training.", only=IMAGE, ge=0, lt=1)
    mixup: float = setting(0.0, "Mixup's alpha, such as 0.2; 0 for none.", only=IMAGE, ge=0)
    cutmix: float = setting(0.0, "CutMix's alpha, such as 1; 0 for none.", only=IMAGE, ge=0)
    class_weights: ClassWeights = setting(
        {}, "Weights in the training loss: `balanced`, or a mapping such as `{cat: 2}`, where others get 1.", only=IMAGE
    )
    ema: float = setting(
        0.0, "Evaluate and export a moving average of the weights, with this decay; 0 for none.", ge=0, lt=1
    )
    seed: int = setting(0, "Seeds the weights, the sample order, augmentation and dropout.", ge=0, lt=2**63, old="SEED")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "`auto` is bf16 on a GPU that has it, else fp32. On a GPU, fp32 multiplies as TF32.", old="TORCH_DTYPE"
    )
    parallelism: Literal["ddp", "fsdp", "hybrid"] = setting(
        "ddp",
        "`ddp` replicates the model, `fsdp` shards it over all ranks, `hybrid` (HSDP) within each node.",
        free=True,
        old="FSDP",
    )
    cpu_offload: bool = setting(False, "Keep a sharded model's weights and optimizer in host memory.", free=True)
    gradient_checkpointing: bool = setting(
        False, "Compute activations again instead of keeping them.", only=TEXT, free=True
    )
    channels_last: bool = setting(True, "Keep images and filters channels-last.", only=IMAGE, free=True)
    compile: Annotated[bool | Literal["auto"], WrapValidator(_switch)] = setting(
        False, "Use torch.compile. `auto` does on a GPU whose node has a compiler.", free=True
    )
    workers: int | None = setting(
        None,
        "Loader threads for each process. Unset: follow the CPU quota.",
        ge=0,
        free=True,
        old="--num_workers NUM_WORKERS",
    )
    log_steps: int = setting(
        10,
        "Add a row to metrics.jsonl this often.",
        ge=1,
        free=True,
        old="--print_interval PRINT_INTERVAL LOGGING_STEPS",
    )
    eval_epochs: int = setting(
        1, "Evaluate after this many epochs; 0 for never.", ge=0, free=True, old="--evaluation_strategy"
    )
    eval_steps: int = setting(0, "Evaluate after this many steps; 0 for never.", ge=0, free=True)
    save_epochs: int = setting(1, "Save after this many epochs; 0 for never.", ge=0, free=True, old="--save_strategy")
    save_steps: int = setting(0, "Save after this many steps; 0 for never.", ge=0, free=True, old="SAVE_STEPS")
    save_minutes: float = setting(15, "Save after this many minutes; 0 for never.", ge=0, free=True)
    keep_checkpoints: int = setting(2, "Keep this many recent checkpoints, and the best.", ge=1, free=True)
    export: Literal["last", "best"] = setting(
        "last",
        "Export the last step's weights, or those of [the best evaluated step](resume.md#the-best-step).",
        free=True,
    )
    best_metric: str = setting("loss", "The evaluation metric that decides which step is the best.", free=True)
    early_stopping_patience: int | None = setting(
        None, "End training after this many evaluations in a row without a new best.", ge=1, free=True
    )
    script: Annotated[list[str], BeforeValidator(_words)] = setting(
        [],
        "[Your own program](own-code.md) in place of our loop: a Python file or `-m MODULE`, then its arguments.",
        free=True,
        old="TRAINING_SCRIPT",
    )
    code: str = setting(
        "",
        "The folder whose Python files the nodes get. Unset: that of the script, or of the task's module.",
        free=True,
    )
    files: Names = setting([], "Further files and folders within `code` for the nodes.", free=True)

    @model_validator(mode="after")
    def _one_way_to_the_global_batch(self) -> Self:
        if self.global_batch_size and self.accumulation_steps != 1:
            raise ValueError("set global_batch_size or accumulation_steps; each follows from the other")
        return self

    @model_validator(mode="after")
    def _only_shards_are_offloaded(self) -> Self:
        if self.cpu_offload and self.parallelism == "ddp":
            raise ValueError("cpu_offload applies only where parallelism is fsdp or hybrid")
        if self.cpu_offload and self.precision == "fp16":
            raise ValueError("cpu_offload does not work with fp16; use bf16 or fp32")
        return self

    @model_validator(mode="after")
    def _the_best_step_can_be_found(self) -> Self:
        asked = {"export=best": self.export == "best", "early_stopping_patience": self.early_stopping_patience}
        if self.script:
            asked["best_metric"] = self.best_metric != "loss"
        for wish in (name for name, is_asked in asked.items() if is_asked):
            if self.script:
                raise ValueError(f"{wish} applies to our loop, which train.script replaces; remove it")
            if not (self.eval_epochs or self.eval_steps):
                raise ValueError(f"{wish} needs evaluations during training; set train.eval_epochs or train.eval_steps")
        return self

    @property
    def needs_best_step(self) -> bool:
        return self.export == "best" or self.early_stopping_patience is not None

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps or self.epochs * steps_per_epoch

    def global_batch(self, world_size: int) -> int:
        return self.global_batch_size or self.batch_size * self.accumulation_steps * world_size

    def batch_norm_warning(self, world_size: int) -> str:
        """For a model that has BatchNorm. Empty unless every micro-batch is a single sample."""
        if self.batch_size > 1 and self.global_batch(world_size) > world_size:
            return ""
        fix = "train.batch_size" if self.batch_size == 1 else "train.global_batch_size (or use fewer ranks)"
        return (
            "BatchNorm is never trained on one sample at a time: its statistics stay as they start, and a new model "
            f"will hardly learn. Raise {fix} so that each rank has 2 or more; accumulation does not help"
        )
