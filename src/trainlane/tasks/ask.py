"""Answers questions that need torch, in a process of its own, so that the asker stays light."""

import dataclasses
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any, cast

from trainlane import host
from trainlane.errors import TrainlaneError, explain, from_exit_code

MAX_TOKENS = 256  # in a prediction, unless the user says otherwise


def ask(question: str, *arguments: Any) -> Any:
    """Call one of the functions below, or any as `module:function`, with JSON values."""
    done = subprocess.run(
        host.quick_python(__name__),
        input=json.dumps([question, arguments]),
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},  # all that is needed has been downloaded
        check=False,
    )
    if done.returncode != 0:
        raise TrainlaneError(f"Could not load torch to answer '{question}':", *done.stderr[-2000:].splitlines())
    code, answer = json.loads(done.stdout.splitlines()[-1])
    if code:
        raise from_exit_code(code, answer)
    return answer


def gpus() -> tuple[str, int]:
    import torch

    return "amd" if torch.version.hip else "nvidia", torch.cuda.device_count()


def predict(trainer: str, folder: str, inputs: list[str], max_tokens: int) -> list[dict[str, Any]]:
    import torch

    from trainlane.tasks.base import Predicting
    from trainlane.tasks.own import trainer_class

    with torch.no_grad():
        return cast(Predicting, trainer_class(trainer)).predict(Path(folder), inputs, max_tokens)


def _main() -> None:
    question, arguments = json.load(sys.stdin)
    try:
        reply = [0, (globals().get(question) or pkgutil.resolve_name(question))(*arguments)]
    except Exception as error:
        if not (known := explain(error)):
            raise
        reply = [known.exit_code, str(known)]
    print("\n" + json.dumps(reply, default=dataclasses.asdict))


if __name__ == "__main__":
    _main()
