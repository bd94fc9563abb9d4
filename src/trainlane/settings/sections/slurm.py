"""What a Slurm job asks for, and how its nodes are set up."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, field_validator

from trainlane.settings.fields import Names, Section, setting

# The launcher depends on its own values for these.
_RESERVED = re.compile(
    r"--(array|clusters?|error|export|job-name|no-requeue|nodes|n?tasks[\w-]*|open-mode|output|signal|test-only|wait|wrap)"
)


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Lines = Annotated[list[str], BeforeValidator(_one_or_more)]


def parse_time(text: str) -> int:
    """Seconds, from one of the forms that `sbatch --time` takes."""
    match = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,7}){0,2})", text, re.ASCII)
    if not match:
        raise ValueError("should be a time such as 90 (minutes), 12:00:00 or 2-00:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def parse_cores(text: str) -> range:
    match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text, re.ASCII)
    if not match or not (cores := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"'{text}' should be a core or a range of cores, such as 49-55")
    return cores


class Slurm(Section):
    account: str = setting("", "The project to charge. Unset: `SBATCH_ACCOUNT`, else your default.")
    partition: str = setting("", "The partition. Unset: the cluster's default.")
    time: str = setting("", "The time limit, as for `sbatch`. Before it ends, the job saves and queues again.")
    options: Lines = setting([], "Further `sbatch` options for the nodes' jobs, each as `--NAME` or `--NAME=VALUE`.")
    module_paths: Lines = setting([], "Folders for `module use`.")
    modules: Names = setting([], "Modules to load, in order.")
    setup: Lines = setting([], "Lines of bash, run as they are after the modules and before the nodes start.")
    python: str = setting("", "The nodes' interpreter. Unset: `python3` in `cluster.image`, else that of this command.")
    binds: Lines = setting([], "Further paths for the container, each as `SOURCE[:TARGET[:OPTIONS]]`.")
    rank_cores: Names = setting([], "For each process of a node, the cores to bind it to, such as `49-55`.")
    shard_partition: str = setting("", "Shard in a job on this partition. Unset: on the login node.")
    shard_cpus: int = setting(16, "Cores for that job, each with 2 GB of memory.", ge=1, le=4096)

    @field_validator("account", "partition", "options", "shard_partition")
    @classmethod
    def _one_line(cls, value: str | list[str]) -> str | list[str]:
        if not "".join(value).isprintable():
            raise ValueError("should hold no line break or control character")
        return value

    @field_validator("time")
    @classmethod
    def _is_time(cls, text: str) -> str:
        if text:
            parse_time(text)
        return text

    @field_validator("options")
    @classmethod
    def _are_options(cls, options: list[str]) -> list[str]:
        for option in options:
            name = option.partition("=")[0]
            if not re.fullmatch(r"--[a-z][a-z0-9-]*", name):
                raise ValueError(f"'{option}' should be one long option, such as --qos=high")
            if _RESERVED.fullmatch(name):
                raise ValueError(f"{name} is for Trainlane to set; `trainlane render` shows the script")
        return options

    @field_validator("rank_cores")
    @classmethod
    def _are_cores(cls, ranges: list[str]) -> list[str]:
        for text in ranges:
            parse_cores(text)
        return ranges
