"""`python -m benchmarks.faults [SEED] [NUMBER...]`. Filling a disk needs root, to mount a small one."""

import os
import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.faults.source import served_digits
from benchmarks.faults.trial import Fault, Trial

_ANYWHERE = ["kill the step", "kill everything", "fill the disk", "Ctrl-C"]
_IN_A_JOB = [*_ANYWHERE, "kill a rank", "kill a node", "kill the node command", "freeze a rank", "cut a checkpoint"]
_PLAN = {
    "download": _ANYWHERE,
    "shard": _ANYWHERE,
    "train": [*_IN_A_JOB, "SIGTERM to a node", "SIGUSR1 to a node", "kill a rank"],
    "save": [*_IN_A_JOB, "SIGTERM to a node", "kill a node", "kill a rank"],
    "export": [*_IN_A_JOB, "SIGTERM to a node"],
}


def draw(seed: int, moments: dict[str, int]) -> list[Fault]:
    chance, faults = random.Random(seed), []
    for stage, actions in _PLAN.items():
        for action in actions:
            first = moments[stage] // 2 if action == "cut a checkpoint" else 0  # there must be one
            faults.append(Fault(stage, chance.randrange(first, moments[stage]) + 1, action, chance.randrange(2)))
    return faults


def main(seed: int = 0, *chosen: int) -> int:
    with tempfile.TemporaryDirectory() as scratch, served_digits() as source:
        folder = Path(scratch)
        sound = Trial(folder / "sound", source, Fault()).run()

        def attempt(number: int, fault: Fault) -> bool:
            try:
                ending = Trial(folder / str(number), source, fault).run()
                causes = ", ".join(str(item["cause"]) for item in ending.attempts if item["stage"] == "train")
                is_right, story = (
                    ending.weights == sound.weights,
                    f"exit {ending.codes}; {causes}; {ending.error[:90]!r}",
                )
                if fault.action == "freeze a rank" and len(ending.attempts) > 1:
                    seconds = ending.attempts[1]["started"] - ending.injected
                    story += f"; {ending.attempts[0]['message']} Replaced after {seconds:.0f} s"
                if " to a node" in fault.action:
                    story += f"; {sum(item['steps_lost'] for item in ending.attempts)} steps lost"
            except Exception as error:
                is_right, story = False, repr(error)
            place = f"{fault.stage} {fault.moment}/{sound.moments[fault.stage]}"
            print(f"{number:2} {'right' if is_right else 'WRONG'} {place:13} {fault.action:22} {story}", flush=True)
            shutil.rmtree(folder / str(number))
            return is_right

        faults = {
            number: fault
            for number, fault in enumerate(draw(seed, sound.moments), 1)
            if (number in chosen or not chosen) and (fault.action != "fill the disk" or os.geteuid() == 0)
        }
        with ThreadPoolExecutor(2) as pool:
            right = sum(pool.map(attempt, faults, faults.values()))
    print(f"{right} of {len(faults)} runs ended with the weights of an undisturbed one")
    return int(right != len(faults))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
