"""Lightning. No callback or logger is added, since checkpoints and the job could see it."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any
from weakref import ref

from ..outbox import outbox
from ..patching import MUTE_TRACKERS, watch
from . import metrics

_OTHER_BATCHES = ("on_validation_batch_end", "on_test_batch_end", "on_predict_batch_end")


class _Trainer:
    def __init__(self) -> None:
        self._step = 0
        self._total: int | None = None
        self._loss_name: str | None = None
        self._returned_loss: float | None = None
        self._stepped = False
        self._names_seen = -1
        self._logged_loss: str | None = None
        self._logging: ref[Any] | None = None  # the trainer whose values go to its loggers now

    def hook(self, trainer: Any, hook_name: str, *args: Any, **_: Any) -> None:
        if hook_name == "on_train_batch_end":
            self._train_batch_end(trainer, args[0])
        elif hook_name in _OTHER_BATCHES:
            outbox.life()
        elif hook_name == "on_train_start":
            self._step, self._total = trainer.global_step, _total(trainer)
            self._names_seen, self._logged_loss = -1, None
            if not any(map(_may_save_on_sigterm, trainer.callbacks)):
                outbox.will_not_save("lightning")
        elif hook_name == "on_train_end":
            outbox.done()

    def _train_batch_end(self, trainer: Any, outputs: Any) -> None:
        step = trainer.global_step
        if step == self._step:  # gradients are being accumulated
            outbox.life()
            return
        self._step, self._stepped = step, True
        outbox.step("framework", step, self._total)
        if not self._logged_loss:
            loss = metrics.number(outputs.get("loss")) if isinstance(outputs, dict) else None
            self._returned_loss = loss and loss * trainer.accumulate_grad_batches

    def after_batch(self, _result: None, connector: Any) -> None:
        """Send each step's loss, which the loggers get only every `log_every_n_steps`."""
        if not self._stepped:
            return
        self._stepped = False
        results = connector.trainer.fit_loop.epoch_loop._results
        if len(results) != self._names_seen:
            self._names_seen = len(results)
            each_step = [result.meta for result in results.values() if result.meta.on_step]
            self._logged_loss = metrics.training_loss(meta.forked_name(True) for meta in each_step)
        name = self._loss_name = self._logged_loss
        if name:
            # The progress bar's values are plain numbers already.
            value = connector._progress_bar_metrics.get(name, connector._callback_metrics.get(name))
            self._send(metrics.numbers({name: value}), name)
        elif self._returned_loss is not None:
            self._loss_name = "loss"
            self._send({"loss": self._returned_loss}, "loss")

    def before_logging(self, connector: Any, *args: Any, **kwargs: Any) -> object:
        trainer, values = connector.trainer, args[0] if args else kwargs["metrics"]
        if trainer.loggers:
            self._logging = ref(trainer)
        else:
            bar = connector._progress_bar_metrics
            self._log(trainer, {name: bar.get(name, value) for name, value in values.items()})
        return MUTE_TRACKERS

    def converted(self, scalars: Mapping[str, Any], *_: Any, **__: Any) -> None:
        """Take the numbers that Lightning has copied from the device for its loggers."""
        if self._logging:
            self._log(self._logging(), scalars)

    def _log(self, trainer: Any, logged: Mapping[str, Any]) -> None:
        values = metrics.numbers(logged)
        values.pop("step", None)
        if trainer.training:
            self._send(values, self._loss_name or metrics.training_loss(values))
        elif not trainer.sanity_checking:
            self._send(metrics.as_evaluation(values, "test_" if trainer.testing else "val_"), None)

    def _send(self, values: Mapping[str, float], loss: str | None) -> None:
        metrics.framework.gives_loss |= loss in values
        outbox.later(metrics.send, "lightning", self._step, values, loss)


def _may_save_on_sigterm(callback: Any) -> bool:
    """SIGTERM reaches callbacks as an exception, which the job's own may answer by saving."""
    if not type(callback).on_exception.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return True
    is_made_for_it = type(callback).__name__ == "OnExceptionCheckpoint"
    return is_made_for_it or bool(getattr(callback, "save_on_exception", False))


def _total(trainer: Any) -> int | None:
    # With manual optimization, each call of any optimizer is a step, so only a limit tells.
    automatic = trainer.lightning_module.automatic_optimization
    total = trainer.estimated_stepping_batches if automatic else trainer.max_steps
    return int(total) if isfinite(total) and total > 0 else None


_trainer = _Trainer()


def watch_hooks(module: Any) -> None:
    watch(module, "_call_callback_hooks", before=_trainer.hook)


def watch_logging(module: Any) -> None:
    watch(module._LoggerConnector, "on_batch_end", after=_trainer.after_batch)
    watch(module._LoggerConnector, "log_metrics", before=_trainer.before_logging)
    watch(module, "convert_tensors_to_scalars", after=_trainer.converted)
