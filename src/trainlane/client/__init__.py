"""The Python API. Each function does what the command of the same name does, and raises `TrainlaneError`."""

from trainlane.client.cluster import compile, render, setup
from trainlane.client.copying import cp
from trainlane.client.estimating import estimate
from trainlane.client.evaluating import evaluate
from trainlane.client.here import prepare, run
from trainlane.client.inspect import Diagnosis, Page, compare, doctor, report
from trainlane.client.predicting import predict
from trainlane.client.published import ModelVersion, models, rollback
from trainlane.client.running import RunSummary, logs, runs, stop
from trainlane.client.server import PipelineRun, Schedule, Server
from trainlane.client.serving import deploy, verify
from trainlane.errors import InputError, Rejected, TrainlaneError
from trainlane.evaluation.endpoints import Verification
from trainlane.remote.transfer import Copy
from trainlane.workspace.estimates import Estimate
from trainlane.workspace.records import Result

__all__ = [
    "Copy",
    "Diagnosis",
    "Estimate",
    "InputError",
    "ModelVersion",
    "Page",
    "PipelineRun",
    "Rejected",
    "Result",
    "RunSummary",
    "Schedule",
    "Server",
    "TrainlaneError",
    "Verification",
    "compare",
    "compile",
    "cp",
    "deploy",
    "doctor",
    "estimate",
    "evaluate",
    "logs",
    "models",
    "predict",
    "prepare",
    "render",
    "report",
    "rollback",
    "run",
    "runs",
    "setup",
    "stop",
    "verify",
]
