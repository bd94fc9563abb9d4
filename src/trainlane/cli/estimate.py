"""The command that says what a run would need."""

import typer

from trainlane import client, console
from trainlane.cli.options import WORKSPACE, Json, Overrides, Recipe, Workspace
from trainlane.workspace.estimates import Estimate

app = typer.Typer()


def _lines(found: Estimate) -> list[str]:
    def memory(title: str, total: int, parts: dict[str, int]) -> list[str]:
        rows = {title: total} | {f"  {name}": size for name, size in parts.items()}
        return [f"{name:<24}{console.memory(size):>10}" for name, size in rows.items()]

    checkpoints = found.checkpoint_bytes * found.checkpoints_kept
    disk = {
        "starting weights": found.download_bytes,
        "shards": found.shard_bytes,
        f"{found.checkpoints_kept} checkpoints": checkpoints,
        "export": found.export_bytes,
    }
    on_cpu = found.accelerator == "cpu"
    return [
        f"{found.parameters:,} parameters, {found.trainable_parameters:,} trainable",
        f"{found.precision} on {console.count(found.ranks, 'CPU rank' if on_cpu else 'GPU')}, "
        f"micro-batch {found.micro_batch}, global batch {found.global_batch}",
        "",
        *memory("A rank's memory" if on_cpu else "A rank's GPU memory", found.gpu_bytes, found.gpu_parts),
        *memory("A node's host memory", found.host_bytes, found.host_parts),
        f"{'A pod would get':<24}{console.memory(found.node_memory):>10}",
        f"{'A rank sends, a step':<24}{console.size(found.sent_bytes):>10}",
        "Disk",
        *(f"  {name:<22}{'unknown' if size is None else console.size(size):>10}" for name, size in disk.items()),
        "",
        *(f"note: {note}" for note in found.notes),
        *found.verdict(),
    ]


@app.command()
def estimate(
    recipe: Recipe, overrides: Overrides = None, workspace: Workspace = WORKSPACE, as_json: Json = False
) -> None:
    """Estimate a run's memory, traffic and disk, from the model's configuration."""
    found = client.estimate(recipe, overrides or (), workspace=workspace)
    print(found.model_dump_json(indent=2) if as_json else "\n".join(_lines(found)))
