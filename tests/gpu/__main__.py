"""`make test-gpu`. Each check is a pytest process of its own, since one CUDA error spoils all later calls."""

import os
from shlex import split

from benchmarks.kit import ON_GPU
from benchmarks.kit.runner import Check, main

_PYTEST = ["-m", "pytest", "-p", "pytest_timeout", "-p", "tests.gpu.reporting", "-p", "no:cacheprovider"]
_OUTPUT = ["-v", "--no-header", "--no-summary", "--tb=short"]

# The most telling come first. Each has its seconds, and what pytest is to run.
_CHECKS = {
    "machine": (120, "tests/gpu/test_machine.py"),
    "pipeline": (270, "tests/gpu/test_pipeline.py"),
    "language": (300, "tests/gpu/test_language.py"),
    "two-nodes": (360, "tests/gpu/test_two_nodes.py"),
    "attention": (180, "tests/gpu/test_attention.py tests/unit/tasks/test_language_models.py -k gpu"),
    "images": (240, "tests/gpu/test_images.py"),
    "estimate": (180, "tests/gpu/test_estimate.py"),
    "compile": (420, "tests/gpu/test_compile.py"),
    "batches": (120, "tests/unit/tasks/test_image_batches.py -k 'gpu or cuda'"),
}

if __name__ == "__main__":
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine may have any
    checks = [Check(name, [*_PYTEST, *_OUTPUT, *split(what)], seconds) for name, (seconds, what) in _CHECKS.items()]
    # The models are small, so most of the time goes to imports, on the host.
    main("test-gpu", checks, at_once=4 if ON_GPU and len(os.sched_getaffinity(0)) >= 8 else 2)
