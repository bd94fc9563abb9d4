"""`make bench-gpu`. The rows run one at a time, as each needs the whole machine."""

from benchmarks.kit.runner import Check, main

_SECONDS = {"gpu-resnet50": 210, "gpu-lora": 300, "gpu-nvjpeg": 210}

if __name__ == "__main__":
    main("bench-gpu", [Check(row, ["-m", "benchmarks", row], seconds) for row, seconds in _SECONDS.items()], at_once=1)
