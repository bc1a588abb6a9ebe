"""Logging metrics to TensorBoard and Weights & Biases. If one fails, the run continues."""

import importlib.util
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.utils import log
from trainer.utils.errors import InputError, missing_packages


class _TensorBoard:
    def __init__(self, output: Path, resumed_step: int, _settings: Mapping[str, Any]) -> None:
        from torch.utils import tensorboard

        writer: Any = tensorboard.SummaryWriter
        self._writer = writer(output / "tensorboard", purge_step=resumed_step + 1, flush_secs=30)

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)

    def close(self, *, finished: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, output: Path, _resumed_step: int, settings: Mapping[str, Any]) -> None:
        import wandb

        name = output / "wandb-id"
        if not name.exists() or not name.read_text():
            name.write_text(uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "dflash"),
            id=os.environ.get("WANDB_RUN_ID", name.read_text()),
            resume="allow",
            dir=output,
            config=dict(settings),
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step cannot decrease, but ours does when a run resumes after a crash.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def close(self, *, finished: bool) -> None:
        # Finishing waits for the network, which would delay a stop or a failure.
        if finished:
            self._run.finish()


_Tracker = _TensorBoard | _WeightsAndBiases
_KINDS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def require(names: Sequence[str]) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise missing_packages("--trackers", missing)


class Trackers:
    def __init__(
        self, names: Sequence[str], output: Path, resumed_step: int, settings: Mapping[str, Any]
    ) -> None:
        self._open: dict[str, _Tracker] = {}
        for name in names:
            try:
                self._open[name] = _KINDS[name](output, resumed_step, settings)
            except Exception as error:  # Each library has its own exception classes.
                raise InputError(
                    f"{name} cannot start: {error}", "correct that, or take it out of --trackers"
                ) from error

    def write(self, record: Mapping[str, Any]) -> None:
        numbers = dict(_numbers(record))
        step = int(numbers.pop("step"))
        self._each(lambda tracker: tracker.write(step, numbers))

    def close(self, *, finished: bool) -> None:
        self._each(lambda tracker: tracker.close(finished=finished))

    def _each(self, action: Callable[[_Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:  # noqa: BLE001 - a tracker must never end the run
                del self._open[name]
                log.notice(f"continuing without {name}, which failed: {error}")


def _numbers(record: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in record.items():
        if isinstance(value, list):
            yield from _numbers({f"{name}/{slot:02d}": x for slot, x in enumerate(value, 1)})
        elif value is not None:
            yield name, value
