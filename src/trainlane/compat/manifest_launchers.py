"""The command lines that start a Python program: python itself, torchrun and other launchers, and their wrappers."""

import posixpath
import re
from dataclasses import dataclass, field

_COMMANDS = {
    "torchrun": "torchrun",
    "accelerate-launch": "accelerate",
    "deepspeed": "deepspeed",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
# These start several processes too. Their options are only listed, since each has its own.
_OTHER_LAUNCHERS = ("mpirun", "mpiexec", "horovodrun", "composer", "colossalai", "fabric", "lightning")
_RUNS_A_FILE = re.compile(r"(uv|poetry|pdm|pipenv|pixi|conda|mamba|micromamba) run|.*\.sh .*")
_RUNS_NOTHING = ("echo", "printf", ":", "grep", "pgrep", "pkill")
_START = re.compile(r"python[\d.]*|torchrun|accelerate(-launch)?|deepspeed")
_MAX_WRAPPER = 200  # words
_NOT_PROGRAMS = ("pip", "venv", "ensurepip", "compileall")
_WITHOUT_VALUE = re.compile(
    r"m|module|standalone|run-path|virtual-local-rank|(dynamo-)?use-.*|no-.*|q|quiet|debug|cpu|tpu|multi-gpu"
    r"|same-network|enable-.*|downcast-bf16|force-multi|elastic-training|bind-cores-to-rank|save-pid"
)


@dataclass
class Launch:
    program: list[str]  # a file or `-m MODULE`, and its arguments
    launcher: str = "python"
    options: dict[str, str] = field(default_factory=dict)  # the launcher's, spelled as `nproc-per-node`
    written: list[str] = field(default_factory=list)  # those and Python's own, as they stood
    wrapper: list[str] = field(default_factory=list)  # what stood before the launcher, such as `conda run -n a`

    @property
    def is_torchrun(self) -> bool:
        return self.launcher in ("torchrun", "torch.distributed.launch")

    @property
    def passes_local_rank(self) -> bool:
        return self.launcher in ("torch.distributed.launch", "deepspeed") and not (
            self.options.keys() & {"use-env", "no-local-rank"}
        )


def _launched(launcher: str, rest: list[str], written: list[str]) -> Launch | None:
    options = {}
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and not _WITHOUT_VALUE.fullmatch(name) and rest and not re.fullmatch(r"--.*|.*\.py", rest[0]):
            value = rest.pop(0)
            word += f" {value}"
        if name.startswith("nproc") and "nproc-per-node".startswith(name):  # argparse takes any prefix
            name = "nproc-per-node"
        options[name] = value
        written += [word] * (name not in ("m", "module"))
    if not rest or "no-python" in options:
        return None
    return Launch(["-m", *rest] if options.keys() & {"m", "module"} else rest, launcher, options, written)


def _python(rest: list[str]) -> Launch | None:
    written = []
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if module := re.fullmatch(r"(-[a-zA-VYZ]*?)m(.*)", word):  # as in `-um pkg` or `-mpkg`
            written += [module[1]] * (module[1] != "-")
            rest[:0] = [module[2]] * bool(module[2])
            if rest and rest[0] in _COMMANDS:
                return _launched(_COMMANDS[rest[0]], rest[1:], written)
            return Launch(["-m", *rest], written=written) if rest and rest[0] not in _NOT_PROGRAMS else None
        if re.fullmatch(r"-|-[a-zA-VYZ]*c.*", word):
            return None
        written.append(f"{word} {rest.pop(0)}" if word in ("-W", "-X") and rest else word)
    return Launch(rest, written=written) if rest and posixpath.basename(rest[0]) != "setup.py" else None


def _direct(words: list[str]) -> Launch | None:
    name, rest = posixpath.basename(words[0]), words[1:]
    if re.fullmatch(r"python[\d.]*", name):
        return _python(rest)
    if name == "accelerate" and rest[:1] == ["launch"]:
        return _launched(name, rest[1:], [])
    if name in _COMMANDS:
        return _launched(_COMMANDS[name], rest, [])
    return Launch(list(words)) if name.endswith(".py") else None


def _wrapped(words: list[str]) -> Launch | None:
    """For a command that is given another to run, as `timeout 1h` and `conda run` are."""
    names = [posixpath.basename(word) for word in words[:_MAX_WRAPPER]]
    other = next((name for name in names if name in _OTHER_LAUNCHERS), None)
    takes_a_file = names[0] == other or _RUNS_A_FILE.fullmatch(" ".join(names[:2]))
    for start, name in enumerate(names):
        is_file = takes_a_file and re.fullmatch(r"[^-=][^=]*\.py", words[start])
        launch = _direct(words[start:]) if is_file or _START.fullmatch(name) else None
        if launch and (launch.program[0] == "-m" or launch.program[0].endswith(".py")):
            launch.wrapper = words[:start]
            if launch.launcher == "python" and other and other in names[:start]:
                launch.launcher = other
            return launch
    return None


def parse(words: list[str]) -> Launch | None:
    """None for a command that starts no Python program."""
    if not words or words[0] in _RUNS_NOTHING:
        return None
    return _direct(words) if _START.fullmatch(posixpath.basename(words[0])) else _direct(words) or _wrapped(words)
