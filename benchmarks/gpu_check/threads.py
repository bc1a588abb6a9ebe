"""Several threads on one GPU: their results, and what a compile does to them."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.callback import callback_handler

from benchmarks.gpu_check.check import CheckFailed, Setup
from benchmarks.gpu_check.reference import flex_gap
from benchmarks.gpu_check.training import Trace, checked, plan_for, trace, training
from trainer.data.packing import Shape


@contextmanager
def _compiles() -> Iterator[list[str]]:
    """The threads in which a forward or a backward began to compile."""
    threads: list[str] = []

    def note(_arguments: Any) -> None:
        threads.append(threading.current_thread().name)

    callback_handler.register_start_callback(note)
    try:
        yield threads
    finally:
        callback_handler.remove_start_callback(note)


def threads_follow_one(setup: Setup) -> Iterator[str]:
    one = checked(setup.small, plan_for(setup.small, setup.devices[:1]))
    device = one.target_devices[0]
    many = replace(one, target_devices=[device] * 2, drafter_devices=[device] * 3)
    with training(setup.small, many) as step, _compiles() as late:
        quiet = Trace.of(step, setup.steps)
    if late:
        raise CheckFailed(f"{len(late)} compile(s) after the warm-up, in {', '.join(late)}")
    yield "nothing compiled after the warm-up"
    yield quiet.beside(trace(setup, one), "2 targets and 3 drafters beside 1", same_kernels=True)

    with (
        training(setup.small, many) as step,
        _compiles() as late,
        ThreadPoolExecutor(1, "late") as pool,
    ):
        compiling = pool.submit(flex_gap, device, torch.float32, Shape(300, 20, 8), 32)
        disturbed = Trace.of(step, setup.steps)
        losses = disturbed.losses.tolist()
        while not compiling.done():
            losses.append(step()[0])
        compiling.result()
    if not late:
        raise CheckFailed("the new shape compiled nothing, so a late compile was not tested")
    if not torch.tensor(losses).isfinite().all():
        raise CheckFailed("a loss during a late compile was not finite")
    what = f"the first of {len(losses)} steps during a late compile"
    yield disturbed.beside(quiet, what, same_kernels=True)
    if not disturbed.equals(quiet):
        raise CheckFailed("the same run in threads gave other bits the second time")
