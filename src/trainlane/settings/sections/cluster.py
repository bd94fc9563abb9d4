"""Where the nodes run, and what they are given."""

from typing import Literal

from trainlane.settings.fields import Section, setting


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
