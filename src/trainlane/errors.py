"""Errors that a user can act on. Each is shown as its message alone, and carries an exit code."""

import errno

from trainlane.redaction import safe_line

# Codes, for errors that other code must tell apart whatever their wording.
NOT_SHARED, NO_ACCESS, DISK_FULL = "workspace-not-shared", "no-access", "disk-full"
STOPPED, TOO_FEW_NODES, MORE_NODES = "stopped", "too-few-nodes", "more-nodes"


class TrainlaneError(Exception):
    """The run failed."""

    exit_code = 1

    def __init__(self, *lines: object, code: str = "") -> None:
        """Each argument is one line. A line break within one comes from a user's text, and is spelt out."""
        super().__init__(*map(safe_line, lines))
        self.code = code

    def __str__(self) -> str:
        return "\n".join(self.args)


class InputError(TrainlaneError):
    """A setting or an input file is wrong."""

    exit_code = 2


class RunConflict(InputError):
    """The run's folder belongs to another process or to other settings, and was left as it was."""


class Interrupted(TrainlaneError):
    """A signal or `trainlane stop` ended the run."""


class Detached(Interrupted):
    """We no longer follow the run, and its job goes on."""


class Evicted(Detached):
    """The step's pod is being taken away. Retrying the step attaches to its job."""

    exit_code = 143  # as the server sees such a step end


class Rejected(TrainlaneError):
    """The model was trained and evaluated, and the gate refused it."""

    exit_code = 3


def from_exit_code(code: int, message: str) -> TrainlaneError:
    """Rebuild an error that another process reported."""
    return {kind.exit_code: kind for kind in (InputError, Rejected)}.get(code, TrainlaneError)(*message.split("\n"))


# torch and safetensors wrap the system's error in types of their own, so only its text survives.
_NO_SPACE = ("No space left on device", "Disk quota exceeded", "File too large")


_NOT_IN_CLIENT = ("torch", "transformers", "huggingface_hub", "pyarrow", "safetensors", "tokenizers")


def needs_whole_install(missing: str) -> InputError:
    return InputError(
        f"This needs {missing}, which the light install leaves out. "
        "Work on the cluster, with `trainlane submit` or --workspace pvc://CLAIM, or install all with `pip install .`"
    )


def explain(error: BaseException) -> TrainlaneError | None:
    """Give the user's view of an error, or None for a fault that needs its traceback."""
    if isinstance(error, TrainlaneError):
        return error
    if isinstance(error, ModuleNotFoundError) and error.name in _NOT_IN_CLIENT:
        return needs_whole_install(str(error.name))
    cause: BaseException | None = error
    while cause is not None:
        where = f" at {cause.filename}" if isinstance(cause, OSError) and cause.filename else ""
        if reason := next((text for text in _NO_SPACE if text in str(cause)), None):
            return TrainlaneError(
                f"The disk is full{where} ({reason}). Free space or enlarge the volume, then run again.", code=DISK_FULL
            )
        if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS):
            return TrainlaneError(f"{cause.strerror}{where}. Check its owner, mode and mount options.", code=NO_ACCESS)
        cause = cause.__cause__ or cause.__context__
    return None
