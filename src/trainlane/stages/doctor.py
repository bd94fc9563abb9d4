"""Pre-flight by itself: on this machine alone, or as a job on the nodes that a run would get."""

import contextlib
import io
from pathlib import Path

from pydantic import Field

from trainlane.errors import NOT_SHARED, InputError, Interrupted, TrainlaneError
from trainlane.launch.registry import launcher_for, resolve
from trainlane.launch.restarts import run_job
from trainlane.node import preflight, torchrun
from trainlane.node.sysfs import SYS, Sysfs
from trainlane.settings import Settings
from trainlane.workspace import RunFolder, Workspace
from trainlane.workspace.files import remove
from trainlane.workspace.layout import new_name
from trainlane.workspace.observations import SHARING_FIX, Finding, Observations, Probe, Survey
from trainlane.workspace.records import JobSpec, Record


class Diagnosis(Record):
    """`environment` is the first node's. Devices and GID indexes may differ, so `environments` has each node's."""

    findings: list[Finding]
    environment: dict[str, str] = Field(default_factory=dict)
    environments: dict[int, dict[str, str]] = Field(default_factory=dict)
    bus_bandwidth: float | None = None  # bytes a second

    @property
    def is_healthy(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def _diagnosis(surveys: list[Survey], findings: list[Finding], bus_bandwidth: float | None = None) -> Diagnosis:
    return Diagnosis(
        findings=findings,
        environment=surveys[0].environment if surveys else {},
        environments={survey.node: survey.environment for survey in surveys},
        bus_bandwidth=bus_bandwidth,
    )


def examine_here(settings: Settings, workspace: Workspace, sysfs: Path | None) -> Diagnosis:
    if sysfs is not None and not sysfs.is_dir():
        raise InputError(f"{sysfs} cannot stand for /sys, as it is not a folder. Name the folder that holds `class`.")
    survey = preflight.survey(settings, workspace.root, torchrun.environment(settings.cluster), Sysfs(sysfs or SYS))
    return _diagnosis([survey], survey.findings)


def examine_nodes(settings: Settings, workspace: Workspace) -> Diagnosis:
    """The job's folder is kept only where its logs may be needed."""
    run = RunFolder(workspace.root / "doctor" / new_name("doctor-"))
    settings = resolve(settings.replace(cluster={"max_restarts": 0, "min_nodes": None}, monitor={"interval": 0}), run)
    spec = JobSpec(stage="doctor", settings=settings.model_dump(mode="json"), dataset="")
    run.lease.parent.mkdir(parents=True)
    failure: TrainlaneError | None = None
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the first node's log would only repeat the findings
            run_job(launcher_for(settings), run, spec)
    except Interrupted:
        remove(run.path)
        raise Interrupted("The check was stopped.") from None
    except TrainlaneError as error:
        failure = error
    files = Observations(run.attempt(attempts[-1].name if (attempts := run.state().attempts) else "doctor-1"))
    findings = files.findings()
    if failure:
        is_apart = failure.code == NOT_SHARED
        fix = SHARING_FIX if is_apart else f"The nodes' logs may say more: {run.logs}"
        findings.append(Finding(check="sharing" if is_apart else "job", level="error", message=str(failure), fix=fix))
    diagnosis = _diagnosis(files.surveys(), findings, (Probe.peek(files.probe) or Probe()).bus_bandwidth)
    if not failure:
        remove(run.path)
    return diagnosis
