"""The Python API. Each function does what the command of the same name does, and raises `TrainlaneError`."""

from trainlane.client.cluster import compile, render, setup
from trainlane.client.here import predict, prepare, run
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace.records import Result

__all__ = ["InputError", "Result", "TrainlaneError", "compile", "predict", "prepare", "render", "run", "setup"]
