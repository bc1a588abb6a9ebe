"""Plain PyTorch: optimizers' steps, and data loaders' batches as a sign of life."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakSet

from .. import patching
from ..outbox import outbox
from ..patching import safely, watch
from .metrics import number

_NESTING_DEPTH = 8  # frames between an optimizer's step and that of one which it wraps


class _StepCounter:
    """Count training steps. A new one begins when an optimizer steps for the second time."""

    def __init__(self) -> None:
        self._step = 0
        self._in_this_step: WeakSet[Any] = WeakSet()
        self._awaits_update = False

    def updated(self, optimizer: Any, hooked_step: FrameType | None = None) -> None:
        self._awaits_update = False
        if hooked_step and _is_nested(hooked_step):
            return
        if not self._in_this_step or optimizer in self._in_this_step:
            self._in_this_step.clear()
            self._step = self._step + 1 if self._step else _saved_step(optimizer)
            outbox.step("optimizer", self._step)
        self._in_this_step.add(optimizer)

    def before_scaler(self, *_: Any, **__: Any) -> None:
        self._awaits_update = True

    def after_scaler(self, _result: Any, _scaler: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        """Count a step that the loss scaler skipped, as the job's own loop does."""
        if self._awaits_update:
            self.updated(optimizer)


def _is_nested(hooked_step: FrameType) -> bool:
    """Whether another optimizer's step, or a subclass's, called this one and will be counted."""
    frame = hooked_step.f_back
    for _ in range(_NESTING_DEPTH):
        if frame is None or frame.f_code is hooked_step.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def _saved_step(optimizer: Any) -> int:
    """Return the step in the optimizer's state, which a resumed run has loaded, or else 1."""
    state = next(iter(optimizer.state.values()), None)
    step = number(state.get("step")) if isinstance(state, dict) else None
    return int(step) if step and step >= 1 else 1


class _Tripwire:
    """Count a step of a compiled optimizer, when compiled code replaces this object.

    torch.compile traces the step's hooks. A call that it cannot trace would break the graph, and a
    counter would be guarded and recompiled. But it repeats a plain assignment after each run of the
    graph, outside it and with no guard, and that assignment frees this object.
    """

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        global _tripwire
        if not exiting():
            optimizer, _tripwire = _tripwire, _Tripwire()
            safely(_counter.updated, optimizer)


_counter = _StepCounter()
_tripwire = _Tripwire()


def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    global _tripwire
    if patching.is_traced():
        _tripwire = optimizer
    else:
        safely(_counter.updated, optimizer, sys._getframe(1))


def watch_optimizers(module: Any) -> None:
    module.register_optimizer_step_post_hook(_after_step)


def watch_loss_scaler(module: Any) -> None:
    watch(module.GradScaler, "step", _counter.before_scaler, _counter.after_scaler)


def watch_data_loaders(module: Any) -> None:
    watch(module._BaseDataLoaderIter, "_next_index", before=lambda _: outbox.life())


def hide_from_compiler(torch: Any) -> None:
    """Keep torch.compile from tracing the hook, or from compiling its functions as new frames."""
    patching.is_traced = torch.compiler.is_dynamo_compiling
    frames = torch._C._dynamo.eval_frame
    entry_points = [_after_step.__code__, _Tripwire.__del__.__code__, safely.__code__]
    if not hasattr(frames, "_FrameExecStrategy"):  # it cannot skip all that a function calls
        patching.switch_compiler = frames.set_eval_frame
        for code in (*entry_points, patching.wrapper_code()):
            frames.skip_code(code)
        return
    strategy, actions = frames._FrameExecStrategy, frames._FrameAction
    # A strategy's second action is for all that the function calls.
    for code in entry_points:
        frames.set_code_exec_strategy(code, strategy(actions.SKIP, actions.SKIP))
    frames.set_code_exec_strategy(patching.wrapper_code(), strategy(actions.SKIP, actions.DEFAULT))
