"""`python -m benchmarks.faults [SEED] [RUN...]`. Filling a disk needs root, to mount a small one."""

import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.faults.actions import Fault
from benchmarks.faults.source import served_digits
from benchmarks.faults.trial import Ending, Trial

_RUNS = 51  # of four faults each. A few faults find nothing to hit, after what an earlier one has done
_TOGETHER = 3  # runs, as they wait much of the time
_ANYWHERE = ["kill the step", "kill everything", "fill the disk", "Ctrl-C", "stall the volume"]
_IN_A_JOB = [
    *_ANYWHERE,
    *("kill a rank", "kill a node", "kill the node command", "freeze a rank", "cut a checkpoint", "API outage"),
    *("SIGTERM to a node", "SIGUSR1 to a node"),
    *("API outage + kill a rank", "stall the volume + SIGTERM to a node", "fill the disk + kill a node"),
    *("SIGTERM to a node + kill a rank", "kill the step + freeze a rank"),
]


def draw(seed: int, moments: dict[str, int]) -> list[list[Fault]]:
    """Each stage meets each of its faults in turn."""
    chance = random.Random(seed)
    decks: dict[str, list[str]] = {stage: [] for stage in moments}

    def fault(stage: str) -> Fault:
        actions = _ANYWHERE if stage in ("download", "shard") else _IN_A_JOB
        actions = [action for action in actions if "fill the disk" not in action or os.geteuid() == 0]
        decks[stage] = decks[stage] or chance.sample(actions, len(actions))
        moment = chance.randrange(moments[stage]) + 1
        return Fault(stage, moment, decks[stage].pop(), chance.randrange(2), chance.choice([3, 15, 45]))

    return [list(map(fault, [("download", "shard")[run % 2], "train", "save", "export"])) for run in range(_RUNS)]


def _summarise(endings: list[Ending], undisturbed: float) -> None:
    actions = Counter(fault.action for ending in endings for fault in ending.injected)
    print(f"{actions.total()} faults:", ", ".join(f"{action} {count}" for action, count in actions.most_common()))
    wall, useful = sum(ending.seconds for ending in endings), undisturbed * len(endings)
    cost = (wall - useful) / actions.total()
    print(f"{useful / wall:.0%} of the wall time was useful: a run needs {undisturbed:.0f} s, and a fault {cost:.0f} s")


def main(seed: int = 0, *chosen: int) -> int:
    with tempfile.TemporaryDirectory() as scratch, served_digits() as source, ThreadPoolExecutor(_TOGETHER) as pool:
        folder = Path(scratch)
        sound = list(pool.map(lambda n: Trial(folder / f"sound-{n}", source).run(), range(_TOGETHER)))

        def attempt(number: int, faults: list[Fault]) -> Ending | None:
            try:
                ending = Trial(folder / str(number), source, *faults).run()
                assert ending.weights == sound[0].weights, "other weights"
            except Exception as error:
                kept = shutil.move(folder / str(number), tempfile.mkdtemp(prefix="faults-"))
                print(f"{number:2} WRONG {'; '.join(map(str, faults))}\n   {error!r}, in {kept}", flush=True)
                return None
            causes = ", ".join(str(item["cause"]) for item in ending.attempts if item["stage"] == "train")
            story = f"exit {ending.codes} after {ending.seconds:.0f} s; {causes}"
            print(f"{number:2} right {'; '.join(map(str, ending.injected))}\n   {story}", flush=True)
            shutil.rmtree(folder / str(number))
            return ending

        runs = {n: faults for n, faults in enumerate(draw(seed, sound[0].moments), 1) if n in chosen or not chosen}
        right = list(filter(None, pool.map(attempt, runs, runs.values())))
    print(f"{len(right)} of {len(runs)} runs ended with the weights of an undisturbed one")
    if right:
        _summarise(right, sum(ending.seconds for ending in sound) / len(sound))
    return int(len(right) != len(runs))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
