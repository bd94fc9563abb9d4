"""What a run would need, as `trainlane estimate` and `plan` are told it."""

from pydantic import BaseModel, Field

from trainlane import console


class Alternative(BaseModel):
    """Other settings for the same run, and what it would need with them."""

    overrides: list[str]
    gpu_bytes: int
    host_bytes: int
    sent_bytes: int

    def __str__(self) -> str:
        return f"{' '.join(self.overrides)} ({console.memory(self.gpu_bytes)} a rank)"


class Estimate(BaseModel):
    """What a run would need, in bytes.

    `gpu_bytes` is a rank's peak, on a CPU that of its process, and `gpu_parts` add up to it. `host_bytes` and
    `host_parts` are the same for a node, and `node_memory` is what its pod would get. `sent_bytes` is what a rank
    passes to collectives in one step. `shard_bytes` is None where only a download would tell.

    `fits` is false where the run exceeds `cluster.gpu_memory` or `cluster.memory`. `problems` then says how, and `fix`
    is the cheapest change that fits. `faster` is a faster layout that fits, as far as those two are set.
    """

    fits: bool
    gpu_bytes: int
    host_bytes: int
    sent_bytes: int
    gpu_parts: dict[str, int]
    host_parts: dict[str, int]
    gpu_memory: int | None
    node_memory: int
    parameters: int
    trainable_parameters: int
    accelerator: str
    precision: str
    ranks: int
    micro_batch: int
    global_batch: int
    download_bytes: int
    shard_bytes: int | None = None
    checkpoint_bytes: int
    checkpoints_kept: int
    export_bytes: int
    problems: list[str] = Field(default_factory=list)
    fix: Alternative | None = None
    faster: Alternative | None = None
    notes: list[str] = Field(default_factory=list)

    def verdict(self) -> list[str]:
        """Whether the run fits, and what to change, as lines of text."""
        if self.fix:
            return [*self.problems, f"The cheapest change that fits: {self.fix}"]
        if not self.fits:
            return [*self.problems, "No layout fits. Take a smaller model, smaller samples, or larger GPUs."]
        lines = ["Set cluster.gpu_memory to have this checked."]
        if self.gpu_memory:
            lines = [
                f"It fits: a rank needs about {console.memory(self.gpu_bytes)} of {console.memory(self.gpu_memory)}."
            ]
        if faster := self.faster:
            lines.append(f"A faster layout {'fits too' if self.gpu_memory else 'may fit'}: {faster}")
            if faster.sent_bytes < self.sent_bytes:
                lines.append(f"It sends {console.size(faster.sent_bytes)} a step, not {console.size(self.sent_bytes)}.")
        return lines
