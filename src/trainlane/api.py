"""What your own script or task imports. To start runs from Python, see `trainlane.client`."""

from trainlane.tasks.own import Task
from trainlane.training.job import Job, Loader, join

__all__ = ["Job", "Loader", "Task", "join"]
