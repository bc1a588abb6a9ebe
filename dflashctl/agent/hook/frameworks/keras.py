"""Keras 3, on any backend. No callback is added, since one can turn off asynchronous logging."""

from __future__ import annotations

import sys
from typing import Any

from ..outbox import outbox
from ..patching import MUTE_TRACKERS, watch
from . import metrics


class _Fit:
    """Count the steps of `fit` across its epochs."""

    def __init__(self) -> None:
        self._fitting = False
        self._step = self._epoch_start = self._logged_step = 0
        self._per_epoch: int | None = None
        self._total: int | None = None

    def begin(self, callbacks: Any, *_: Any, **__: Any) -> None:
        self._fitting, self._step, self._logged_step = True, 0, 0
        self._per_epoch, epochs = callbacks.params.get("steps"), callbacks.params.get("epochs")
        self._total = int(self._per_epoch * epochs) if self._per_epoch and epochs else None
        outbox.will_not_save("keras")

    def epoch_begin(self, _callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
        # A resumed run starts at a later epoch.
        self._epoch_start = self._step or epoch * (self._per_epoch or 0)

    def batch_end(self, _callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
        self._step = self._step_of(batch)
        outbox.step("framework", self._step, self._total)

    def batch_logs(self, _history: Any, batch: int, logs: Any = None) -> None:
        """Take the numbers that Keras has copied from the device, perhaps on a pool's thread."""
        step = self._step_of(batch)
        if step > self._logged_step:
            self._logged_step = step
            self._send(step, metrics.numbers(logs))

    def epoch_logs(self, _history: Any, _epoch: int, logs: Any = None) -> None:
        self._send(self._step, metrics.numbers(logs))

    def evaluated(self, _callbacks: Any, logs: Any = None) -> None:
        if not self._fitting:  # a validation's values come with its epoch's
            self._send(self._step, metrics.as_evaluation(metrics.numbers(logs), "eval_"))

    def end(self, *_: Any, **__: Any) -> None:
        self._fitting = False
        outbox.done()

    def _step_of(self, batch: int) -> int:
        # With `steps_per_execution`, the last batch's number can lie beyond the epoch.
        return int(self._epoch_start + min(batch + 1, self._per_epoch or sys.maxsize))

    def _send(self, step: int, values: dict[str, float]) -> None:
        metrics.framework.gives_loss = True
        outbox.later(metrics.send, "keras", step, values, "loss")


def watch_callbacks(module: Any) -> None:
    fit, callbacks = _Fit(), module.CallbackList
    watch(callbacks, "on_train_begin", before=fit.begin)
    watch(callbacks, "on_epoch_begin", before=fit.epoch_begin)
    watch(callbacks, "on_train_batch_end", before=fit.batch_end)
    watch(callbacks, "on_epoch_end", before=lambda *_, **__: MUTE_TRACKERS)
    watch(callbacks, "on_test_end", before=fit.evaluated)
    watch(callbacks, "on_train_end", before=fit.end)
    for name in ("on_test_batch_end", "on_predict_batch_end"):
        watch(callbacks, name, before=lambda *_, **__: outbox.life())
    # Every `fit` has a History, which gets plain numbers.
    watch(module.History, "on_train_batch_end", before=fit.batch_logs)
    watch(module.History, "on_epoch_end", before=fit.epoch_logs)
