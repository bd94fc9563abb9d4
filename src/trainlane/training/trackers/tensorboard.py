"""The run's metrics as TensorBoard events, in RUN/tensorboard. Losing them is no reason to fail."""

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from trainlane.evaluation.best import eval_columns, is_evaluation
from trainlane.workspace import RunFolder

Row = Mapping[str, Any]


class TensorBoard:
    def __init__(self, run: RunFolder, rows: Iterable[Row], *, replace: bool = True) -> None:
        """Write these rows, by default in place of the earlier events, which may tell of lost steps."""
        from torch.utils.tensorboard import SummaryWriter  # only rank 0 needs it

        self._writer, folder = None, run.path / "tensorboard"
        with contextlib.suppress(OSError):
            for earlier in folder.glob("events.out.tfevents.*.trainlane-*") if replace else ():
                earlier.unlink()
            self._writer = SummaryWriter(str(folder), filename_suffix=f".trainlane-{secrets.token_hex(2)}")
        self.log(*rows)

    def log(self, *rows: Row) -> None:
        if self._writer is None:
            return
        try:
            for row in rows:
                for name, value in row.items():
                    if name not in ("step", "time") and isinstance(value, int | float):
                        tag = f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}"
                        self._writer.add_scalar(tag, value, row["step"], row.get("time"))
            self._writer.flush()
        except OSError:
            self._writer = None  # its thread has ended


def add_evaluation(run: RunFolder, evaluation: Row, exported_step: int | None) -> None:
    """Add the final evaluation at the exported step, unless training has evaluated that one already."""
    state = run.state()
    step = exported_step or state.exported_step or state.trained_steps or max(run.checkpoint_steps(), default=0)
    if not any(row["step"] == step and is_evaluation(row) for row in run.metric_rows()):
        TensorBoard(run, [{"step": step, **eval_columns(evaluation)}], replace=False)
