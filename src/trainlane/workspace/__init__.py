"""The folder that all nodes share: its layout, safe ways to write in it, and the records kept there."""

from trainlane.workspace.layout import AttemptFolder, RunFolder, Workspace

__all__ = ["AttemptFolder", "RunFolder", "Workspace"]
