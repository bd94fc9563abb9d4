"""After running out of GPU memory, a run goes on with half its micro-batch and the same global batch."""

from trainlane import console
from trainlane.settings import Settings
from trainlane.workspace import AttemptFolder
from trainlane.workspace.files import key_of
from trainlane.workspace.records import Failure, Halved, JobSpec, Phase, RunState, Stage

# What takes memory in these does not follow train.batch_size.
_WITHOUT_BATCHES = (Phase.STARTING, Phase.LOADING_BASE_MODEL, Phase.GENERATING)
_FOR_MEMORY = ("batch_size", "parallelism", "cpu_offload", "gradient_checkpointing", "compile")


def _key(spec: JobSpec) -> str:
    """Whoever changes what the memory depends on gets the micro-batch that they ask for again."""
    settings = Settings.model_validate(spec.as_asked().settings)
    return key_of([getattr(settings.train, name) for name in _FOR_MEMORY], settings.cluster.world_size)


def _uses_our_loop(spec: JobSpec) -> bool:
    return spec.stage != "doctor" and not spec.settings["train"]["script"]


def batch_size(spec: JobSpec) -> int | None:
    return spec.settings["train"]["batch_size"] if _uses_our_loop(spec) else None


def _global_batch(spec: JobSpec, settings: Settings) -> int:
    return spec.global_batch or settings.train.global_batch(settings.cluster.world_size)


def _resized(spec: JobSpec, size: int) -> JobSpec:
    settings = Settings.model_validate(spec.settings)
    changes = {"batch_size": size, "accumulation_steps": 1, "global_batch_size": _global_batch(spec, settings)}
    return spec.model_copy(
        update={
            "settings": spec.settings | {"train": spec.settings["train"] | changes},
            "before_halving": {name: getattr(settings.train, name) for name in changes},
            "then_score": spec.then_score and _resized(spec.then_score, size),
        }
    )


def applied(state: RunState, spec: JobSpec) -> JobSpec:
    """The spec with the micro-batch that the run has come down to. What suits training suits evaluation."""
    known = [halved for stage, halved in state.halved.items() if stage in ("train", spec.stage)]
    if not (known and _uses_our_loop(spec)):
        return spec
    sizes = [halved.batch_size for halved in known if halved.key == _key(spec)]
    if not sizes:
        return spec
    if state.attempts and state.attempts[-1].cause != "gpu-memory":  # or it has just been said
        console.note(
            f"the micro-batch stays at {min(sizes):,}, as train.batch_size={batch_size(spec)} ran out of GPU memory"
        )
    return _resized(spec, min(sizes))


def _largest_micro_batch(spec: JobSpec, stage: Stage, failure: Failure) -> int:
    """In training, a rank's share of the global batch is split evenly, so it may be less than train.batch_size."""
    settings = Settings.model_validate(spec.settings)
    if stage != "train" or failure.phase == Phase.EVALUATING:
        return settings.train.batch_size
    share = -(-_global_batch(spec, settings) // settings.cluster.world_size)
    passes = -(-share // settings.train.batch_size)
    return -(-share // passes)


def record(state: RunState, folder: AttemptFolder, failure: Failure) -> str:
    """Note the micro-batch of the attempts after this one, and say what it is. Empty where halving cannot help."""
    spec = JobSpec.peek(folder.spec)
    if failure.cause != "gpu-memory" or spec is None or not _uses_our_loop(spec):
        return ""
    stage: Stage = "evaluate" if folder.exported.exists() else spec.stage
    size = _largest_micro_batch(spec, stage, failure)
    if size == 1 or failure.phase in _WITHOUT_BATCHES:
        state.halved.pop(stage, None)  # the batch was not at fault, so whoever mends the cause starts afresh
        return ""
    half = -(-size // 2)
    state.halved[stage] = Halved(key=_key(spec), batch_size=half)
    if stage == "evaluate":
        return f"Halving evaluation's micro-batch from {size:,} to {half:,}."
    return f"Halving the micro-batch from {size:,} to {half:,}; the global batch stays {spec.global_batch:,}."


def why_not(settings: Settings, failure: Failure) -> str:
    """Why a run that is out of GPU memory ends, and what to change."""
    train = settings.train
    if train.script:
        return "A script's batch is not halved for it. Lower it, or train.batch_size if the script uses our loader."
    is_text = settings.spec.has_base_model
    changes = {
        "set train.gradient_checkpointing=true": is_text and not train.gradient_checkpointing,
        "set train.parallelism=fsdp": train.parallelism == "ddp" and settings.cluster.world_size > 1,
        "set train.cpu_offload=true": train.parallelism != "ddp" and not train.cpu_offload,
        "set train.precision=bf16": train.precision == "fp32",
        "lower data.max_seq_length": is_text,
        "lower data.image_size": not is_text,
    }
    reason = "Even train.batch_size=1 does not fit"
    if failure.phase in _WITHOUT_BATCHES:
        reason = f"That was while {failure.phase}, where a lower train.batch_size does not help"
    advice = ", ".join(change for change, applies in changes.items() if applies)
    return f"{reason}. Check that nothing else uses the GPU. Then {advice}, or take a smaller model or larger GPUs."
