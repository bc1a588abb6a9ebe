"""The Hugging Face Trainer. No callback is added, since checkpoints and logs could show it."""

from __future__ import annotations

from math import isfinite, nan
from typing import Any

from ..outbox import outbox
from ..patching import MUTE_TRACKERS, watch
from . import metrics


class _Trainer:
    """Follow the Trainer's events, and undo `logging_nan_inf_filter`, which hides a NaN loss."""

    def __init__(self) -> None:
        self._losses: list[float] = []  # of this step's batches, if they are on the CPU
        self._diverged = False
        self._interrupted = False

    def interrupted(self, *_: Any) -> None:
        """Note that SIGTERM is ending the loop, which then looks like early stopping."""
        self._interrupted = True

    def after_batch(self, loss: Any, *_: Any, **__: Any) -> None:
        value = metrics.number(loss)
        if value is not None:
            self._losses = [*self._losses[-1000:], value]

    def event(self, _handler: Any, event: str, args: Any, state: Any, *_: Any, **more: Any) -> Any:
        if event == "on_step_end":
            self._step_end(state.global_step, state.max_steps)
        elif event in ("on_substep_end", "on_prediction_step"):
            outbox.life()
        elif event == "on_train_begin" and not getattr(args, "enable_jit_checkpoint", False):
            outbox.will_not_save("transformers")
        elif event == "on_train_end" and not self._interrupted:
            outbox.done()
        elif event in ("on_log", "on_predict"):
            values = metrics.numbers(more["logs" if event == "on_log" else "metrics"])
            if "loss" in values and (self._diverged or _hides_nan(args, values)):
                values["loss"] = nan
            self._send(state.global_step, values)
            return MUTE_TRACKERS
        return None

    def _step_end(self, step: int, total: int) -> None:
        outbox.step("framework", int(step), int(total) if total > 0 else None)
        losses, self._losses = self._losses, []
        finite = [loss for loss in losses if isfinite(loss)]
        if losses and not finite:
            self._diverged = True
            self._send(step, {"loss": nan})
        elif self._diverged:
            self._diverged = False
            self._send(step, {"loss": sum(finite)})  # each is already its share of the step's

    def _send(self, step: int, values: dict[str, float]) -> None:
        metrics.framework.gives_loss = True
        # The final summary calls its mean `train_loss`, and an evaluation's names have a prefix.
        outbox.later(metrics.send, "transformers", int(step), values, "loss")


def _hides_nan(args: Any, values: dict[str, float]) -> bool:
    """Whether the filter dropped every loss since the last log, which leaves exactly 0."""
    filtered = getattr(args, "logging_nan_inf_filter", False)
    return filtered and values["loss"] == 0 and not isfinite(values.get("grad_norm", 0))


_trainer = _Trainer()


def watch_trainer(module: Any) -> None:
    watch(module.CallbackHandler, "call_event", before=_trainer.event)
    watch(module.Trainer, "training_step", after=_trainer.after_batch)


def watch_sigterm(module: Any) -> None:
    watch(module.CheckpointManager, "execute_jit_checkpoint", before=_trainer.interrupted)
