"""Starts the pipeline on this machine, shows what its steps report, and ends it when we are told to."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from trainlane import console, host
from trainlane.client.display import Display
from trainlane.errors import Interrupted, TrainlaneError, from_exit_code


def drive(arguments: dict[str, str], variables: dict[str, str], log: Path) -> None:
    """Run the pipeline to its end, and raise the error of the step that failed."""
    process = subprocess.Popen(
        host.quick_python("trainlane.pipelines.local"),
        env={key: value for key, value in (os.environ | variables).items() if key != "KFP_POD_NAME"},
        stdin=subprocess.PIPE,  # it closes when we die, however that happens
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    signals: list[int] = []
    errors: list[console.Event] = []

    def on_signal(number: int) -> None:
        signals.append(number)
        if len(signals) > 1 and number == signal.SIGINT:  # a second Ctrl-C will not wait for the save
            host.send(host.family(process.pid))
        elif len(signals) == 1:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        stop_signals.append(signal.SIGHUP)
    with (
        process,
        host.on_signals(on_signal, *stop_signals),
        contextlib.closing(Display(sys.stdout)) as display,
    ):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(arguments), file=process.stdin, flush=True)
        for raw in process.stdout:
            line = re.sub(r"\x1b\[[\d;]*m", "", raw).removeprefix("     ")  # KFP colours and indents
            line = line.lstrip() if line.lstrip().startswith("[trainlane ") else line
            with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
                file.write(line)
            if event := console.parse(line):
                if event.kind == "error":
                    errors.append(event)
                display.show(event)
                if signals and event.kind == "step":  # the signal fell between two steps
                    os.killpg(process.pid, signal.SIGTERM)
        process.wait()
    if errors:
        raise from_exit_code(errors[0].exit_code, "\n".join(event.text for event in errors))
    if process.returncode and signals:
        raise Interrupted(f"Stopped by {signal.Signals(signals[0]).name}.")
    if process.returncode:
        raise TrainlaneError(f"A step ended without saying why; it may have been killed. See {log}")
