"""Pre-flight's checks of what torch needs from the node: a driver that is new enough, and a compiler."""

import importlib.util
from collections.abc import Iterator, Mapping

from trainlane.node import libraries
from trainlane.node.gpus import Gpu
from trainlane.settings import Settings
from trainlane.tasks import compilers
from trainlane.workspace.observations import Finding, Level

# The oldest driver for each major release of CUDA. It runs all of that release's minor ones.
_DRIVERS = {11: 450, 12: 525, 13: 580}


def driver(gpu: Gpu, environment: Mapping[str, str], level: Level) -> Iterator[Finding]:
    """libcuda has the last word, since the forward compatibility package puts a newer one over an old driver."""
    built = libraries.torch_cuda()
    if gpu.vendor != "nvidia" or not built:
        return
    major, branch = int(built.partition(".")[0]), gpu.driver.partition(".")[0]
    supported = libraries.driver_cuda(environment)
    if supported is None and branch.isdigit() and major in _DRIVERS:
        supported = max((release for release, oldest in _DRIVERS.items() if int(branch) >= oldest), default=0)
    if supported is None:
        return
    if supported >= major:
        yield Finding(check="driver", level="ok", message=f"Driver {gpu.driver} runs torch's CUDA {built}.")
        return
    needed = f"driver {_DRIVERS[major]} or later" if major in _DRIVERS else "a newer driver"
    yield Finding(
        check="driver",
        level=level,
        message=f"torch is built for CUDA {built}, which needs {needed}, and this node has {gpu.driver}.",
        fix=f"Update the driver, or use a torch for CUDA {supported or major - 1} in the image, "
        f"or put NVIDIA's cuda-compat-{built.replace('.', '-')} on LD_LIBRARY_PATH.",
    )


def compiler(settings: Settings, environment: Mapping[str, str], *, has_gpus: bool) -> Iterator[Finding]:
    """`train.compile=auto` does without one."""
    compiles = settings.train.compile is True and not settings.train.script
    if not (compiles or (has_gpus and importlib.util.find_spec("triton"))):
        return
    lacks = compilers.lacking(environment, for_gpus=has_gpus)
    if not lacks:
        yield Finding(check="compiler", level="ok", message="A compiler and Python's headers are there.")
        return
    who = "train.compile needs" if compiles else "torch builds some GPU kernels as it runs, and then needs"
    yield Finding(
        check="compiler",
        level="error" if compiles else "warning",
        message=f"{who} {' and '.join(lacks)}, which this node lacks.",
        fix="Install g++ and python3-dev in the image" + (", or set train.compile=false." if compiles else "."),
    )
