"""Slurm's own commands. None of them needs accounting, and their output is asked for in a fixed form."""

import os
import re
import subprocess
from dataclasses import dataclass

from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import Unreachable

_SECONDS = 120
_PASSING = re.compile(
    r"unable to contact|timed out|connection re(fused|set)|transport endpoint|zero bytes|temporarily|standby mode",
    re.IGNORECASE,
)
_FINAL = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class CommandRefused(TrainlaneError):
    """Slurm answered, and the answer was no."""


@dataclass(frozen=True)
class Entry:
    """A job as the queue shows it."""

    id: str
    state: str
    reason: str
    has_choices: bool = False  # of partition or QOS, of which the reason tells of only one

    @property
    def is_live(self) -> bool:
        return not _FINAL.fullmatch(self.state)


def _environment() -> dict[str, str]:
    """A user's SQUEUE_* and SCANCEL_* would hide our job, and an enclosing allocation's shape would leak into it."""
    dropped = ("SQUEUE_", "SCANCEL_", *(("SLURM_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()))
    return {
        name: value for name, value in os.environ.items() if name in _SITE_VARIABLES or not name.startswith(dropped)
    }


def call(*command: str, text: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            errors="replace",
            env=_environment(),
            timeout=_SECONDS,
            start_new_session=True,  # Ctrl-C is ours to act on, and must not cut a submission in half
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on PATH. With Slurm, run Trainlane on a login node.") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} gave no answer in {_SECONDS} s") from None
    if done.returncode:
        lines = [line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines()]
        said = "; ".join(filter(None, lines)) or f"exit code {done.returncode}"
        raise Unreachable(said) if _PASSING.search(said) else CommandRefused(f"{command[0]} says: {said}")
    return done.stdout


def jobs_named(name: str, uid: int) -> list[Entry]:
    """Slurm forgets a job some minutes after its end."""
    form = "-o%i|%T|%r|%P %q"
    listing = call("squeue", "--noheader", "--all", "--states=all", f"--user={uid}", f"--name={name}", form)
    rows = re.findall(r"^(\d+)\|(\w+)\|([^|\n]*)(.*)$", listing, re.MULTILINE)
    return [Entry(number, state, reason, "," in places) for number, state, reason, places in rows]
