"""`make gpu-kit`: gathers the wheels that an offline GPU machine lacks. It needs only Python, pip and git."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from benchmarks.kit import PYTHON_FILE

ROOT = Path(__file__).parents[2]
LIMIT = 64 << 20

# Of the project's dependencies, those that the machine has. Any other is gathered, with all that it needs.
_PRESENT = {
    *("filelock", "huggingface_hub", "jinja2", "numpy", "nvidia-ml-py", "peft", "pillow", "psutil", "pyarrow"),
    *("pyyaml", "requests", "rich", "safetensors", "tensorboard", "torch", "torchvision", "transformers", "typer"),
    *("charset-normalizer", "xxhash"),
}
_ALONE = {"bitsandbytes", "simplejpeg"}  # their needs would bring a second torch and numpy
_PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def lacking() -> dict[str, str]:
    """Requirements by name, without their markers, which pip would judge by this machine."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["qlora"]]
    named = {re.split(r"[^\w.-]", item)[0]: item.partition(";")[0] for item in listed}
    return {name: item for name, item in named.items() if name not in _PRESENT}


def _pip(*arguments: object) -> None:
    done = subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "-q"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip {arguments[0]} failed:\n{done.stderr}")


def keep_one_cuda(wheel: Path, target: Path, cuda: str) -> None:
    """bitsandbytes has a library for each kind of GPU and version of CUDA, and with all it would not fit."""
    wanted = f"libbitsandbytes_cuda{cuda}"

    def is_kept(name: str) -> bool:
        return "libbitsandbytes_" not in name or "libbitsandbytes_cpu" in name or wanted in name

    with zipfile.ZipFile(wheel) as whole:
        if not any(wanted in name for name in whole.namelist()):
            sys.exit(f"{wheel.name} has no library for CUDA {cuda}. Check KIT_CUDA.")
        with zipfile.ZipFile(target, "w") as part:
            for member in (member for member in whole.infolist() if is_kept(member.filename)):
                content = whole.read(member)
                if member.filename.endswith(".dist-info/RECORD"):
                    content = "".join(filter(is_kept, content.decode().splitlines(keepends=True))).encode()
                part.writestr(member, content)


def gather(kit: Path, python: str, cuda: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        built, fetched, wanted = Path(scratch, "built"), Path(scratch, "fetched"), lacking()
        # It has come without a wheel, and pip takes only wheels for another machine.
        _pip("wheel", "--no-deps", "-w", built, wanted["kfp"].replace("kfp", "kfp-server-api"))
        download = ["download", "--only-binary=:all:", f"--python-version={python}", "-f", built, "-d", fetched]
        download += [f"--platform={platform}" for platform in _PLATFORMS]
        _pip(*download, *(item for name, item in wanted.items() if name not in _ALONE))
        _pip(*download, "--no-deps", *(wanted[name] for name in _ALONE))
        (whole,) = fetched.glob("bitsandbytes-*.whl")
        keep_one_cuda(whole.rename(built / whole.name), whole, cuda)
        kit.mkdir(parents=True, exist_ok=True)
        for old in kit.glob("*.whl"):  # two versions of a package would stop the installation
            old.unlink()
        (kit / PYTHON_FILE).write_text(f"{python}\n")
        for wheel in fetched.iterdir():
            shutil.move(wheel, kit)


def checkout_bytes() -> int:
    """Of the files that git tracks or does not ignore."""
    names = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    paths = (ROOT / os.fsdecode(name) for name in names.split(b"\0") if name)
    return sum(path.lstat().st_size for path in paths if os.path.lexists(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--python", required=True, help="the machine's version of Python, such as 3.12")
    parser.add_argument("--cuda", required=True, help="the major version of its torch's CUDA, such as 13")
    options = parser.parse_args()
    if any(options.kit.glob("*")) and not (options.kit / PYTHON_FILE).exists():
        sys.exit(f"{options.kit} holds files, and is not a kit. Name another folder in KIT.")
    gather(options.kit, options.python, options.cuda)
    wheels = list(options.kit.glob("*.whl"))
    kit, checkout = sum(wheel.stat().st_size for wheel in wheels), checkout_bytes()
    print(
        f"{options.kit} has {len(wheels)} wheels for Python {options.python}, of {kit / 2**20:.1f} MiB. "
        f"With the checkout, that is {(kit + checkout) / 2**20:.1f} MiB."
    )
    if kit + checkout >= LIMIT:
        sys.exit(f"It must be under {LIMIT >> 20} MiB.")


if __name__ == "__main__":
    main()
