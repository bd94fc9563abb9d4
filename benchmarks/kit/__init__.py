"""The GPU kit: tests and benchmarks for a machine with one GPU, no network and little time. See docs/testing.md."""

import os

# Never guessed from the machine, so that a GPU which torch cannot use is a failure.
DEVICE = os.environ.get("TRAINLANE_KIT_DEVICE", "cuda")
if DEVICE not in ("cuda", "cpu"):
    raise SystemExit(f"The device is '{DEVICE}'. Choose cuda, or cpu for the toy size.")
ON_GPU = DEVICE == "cuda"
ACCELERATOR = "nvidia" if ON_GPU else "cpu"
PATIENCE = 1 if ON_GPU else 3  # multiplies the time limits, as the toy size shares its cores with other tests

DETAILS = "TRAINLANE_KIT_DETAILS"  # names the JSON file in which a check may keep its own results
PYTHON_FILE = "python-version"  # in the kit's folder


def row_name(name: str) -> str:
    return name if ON_GPU else f"{name} (toy)"
