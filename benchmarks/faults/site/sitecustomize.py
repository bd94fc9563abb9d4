"""Counts a run's file operations in each stage, and holds the process that comes to a chosen one.

A fault can so be placed in a moment that lasts a millisecond, with no change to the product.
"""

import os
import re
import sys
import time

FOLDER = os.environ["FAULT_FOLDER"]
STAGE, _, NUMBER = os.environ["FAULT_MOMENT"].partition(" ")
STAGES = re.compile(
    re.escape(os.environ["FAULT_WORKSPACE"])
    + r"/(?:(?P<download>downloads/\.?[0-9a-fp])|(?P<shard>datasets/\.[0-9a-f])"
    + r"|runs/[^/]+/(?:(?P<train>metrics\.jsonl)|(?P<save>checkpoints/\.step-.*partial)"
    + r"|(?P<export>\.model\..*partial)))"
)


def _watch(event: str, arguments: tuple[object, ...]) -> None:
    if event not in ("open", "os.rename", "os.mkdir") or not (match := STAGES.match(str(arguments[0]))):
        return
    if match.lastgroup == "train" and arguments[1] != "a":  # it is also read, as often as the timing has it
        return
    with open(f"{FOLDER}/{match.lastgroup}", "ab", buffering=0) as counter:  # noqa: PTH123
        counter.write(b".")
        number = counter.tell()
    if (match.lastgroup, str(number)) == (STAGE, NUMBER):
        os.mkdir(f"{FOLDER}/held")  # noqa: PTH102
        while os.path.exists(f"{FOLDER}/held"):  # noqa: PTH110
            time.sleep(0.01)


sys.addaudithook(_watch)
