"""The values that a job gives to TensorBoard, wandb or `Accelerator.log`."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..outbox import outbox
from ..patching import MUTE_TRACKERS, this_thread, watch
from . import metrics

_STEP_NAMES = (
    *("global_step", "step", "iter", "iteration"),
    *("train/global_step", "train/step", "trainer/global_step"),
)
_MAX_SCALAR_BYTES = 1000  # a larger summary is an image or the like
_VALIDATION_FOLDERS = ("val", "valid", "validation", "eval")


class _Series:
    """Choose the training loss among all that the job logs, and follow the step that it has."""

    def __init__(self) -> None:
        self._loss: str | None = None
        self._step = self._previous = -1

    def log(self, source: str, step: int | None, values: dict[str, float]) -> None:
        loss = metrics.training_loss([self._loss or "", *values])
        # A plainer name may follow in this same step, and the supervisor keeps the first one.
        settled = loss is not None and (loss == self._loss or metrics.is_plain_loss(loss))
        if loss != self._loss:
            self._loss, self._step = loss, -1
        training = loss in values if loss else not all(map(metrics.is_evaluation, values))
        if step is not None and training:
            # One step back is a value for each epoch. Two that rise are a new start.
            if step > self._step or self._previous < step < self._step:
                self._step = step
                outbox.step("logger", step)
            self._previous = step
        trusted = settled and not metrics.framework.gives_loss
        metrics.send(source, step, values, loss if trusted else None)


_series = _Series()
_training_writer_seen = False


def _step(value: Any) -> int | None:
    step = metrics.number(value)
    return int(step) if step is not None and 0 <= step < 2**63 else None


def _log_mapping(source: str, data: Mapping[str, Any], step: Any) -> object:
    if not this_thread.muted:
        values = metrics.numbers(data)
        named = [values.pop(name) for name in _STEP_NAMES if name in values]
        step = _step(named[0] if step is None and named else step)
        if step is None:  # its place among the optimizer's steps is all that dates it
            _series.log(source, step, values)
        else:
            outbox.later(_series.log, source, step, values)
    return MUTE_TRACKERS


def watch_wandb(module: Any) -> None:
    def log(_run: Any, data: Any, step: Any = None, *_: Any, **__: Any) -> object:
        return _log_mapping("wandb", data, step)

    watch(module.Run, "log", before=log)


def watch_accelerate(module: Any) -> None:
    def log(_accelerator: Any, values: Any, step: Any = None, *_: Any, **__: Any) -> object:
        return _log_mapping("accelerate", values, step)

    watch(module.Accelerator, "log", before=log)


class _TensorBoard(threading.local):
    """Read summaries as they are written, when the writer has already copied any tensor's value."""

    def __init__(self) -> None:
        self._grouped: list[str] = []  # the names of an `add_scalars` call that is under way

    def before_scalars(
        self, _writer: Any, main_tag: str, tag_scalar_dict: Any, *_: Any, **__: Any
    ) -> None:
        self._grouped = [f"{main_tag}/{tag}" for tag in tag_scalar_dict]

    def summary(
        self, writer: Any, summary: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        grouped = self._grouped.pop(0) if self._grouped else None
        if this_thread.muted:
            return
        step = _step(global_step)
        if step is None:
            self._read(writer.get_logdir(), summary, step, grouped)
        elif summary.ByteSize() < _MAX_SCALAR_BYTES:
            outbox.later(self._read, writer.get_logdir(), summary, step, grouped)

    def _read(self, folder: object, summary: Any, step: int | None, grouped: str | None) -> None:
        for entry in summary.value:
            value = _scalar(entry)
            if value is not None and entry.tag != "hp_metric":  # Lightning's placeholder
                values = {grouped: value} if grouped else _named(folder, entry.tag, value)
                _series.log("tensorboard", step, values)


@lru_cache(maxsize=100)
def _folder_name(path: object) -> str:
    return os.path.basename(str(path).rstrip("/"))


def _named(path: object, tag: str, value: float) -> dict[str, float]:
    """Tell apart the same tags in two writers, such as `runs/train` and `runs/val`."""
    global _training_writer_seen
    folder = _folder_name(path)
    # By itself, `runs/test` is more likely a trial run.
    if folder in _VALIDATION_FOLDERS or (folder == "test" and _training_writer_seen):
        return metrics.as_evaluation({tag: value}, f"{folder}_")
    _training_writer_seen |= folder != "test"
    return {tag: value}


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(f"{entry.simple_value:.7g}")  # as many digits as single precision has
    if entry.metadata.plugin_data.plugin_name == "scalars":
        return float([*entry.tensor.double_val, *entry.tensor.float_val][0])
    return None


def watch_tensorboard(module: Any) -> None:
    reader = _TensorBoard()
    watch(module.SummaryWriter, "add_scalars", before=reader.before_scalars)
    watch(module.FileWriter, "add_summary", before=reader.summary)
