"""Warming a job up and training it under all of the mock's checks.

As a script it does so in a process of its own, which has no contexts and no compiled code yet.
"""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.mock_cuda import counters, qwen3, races
from tests.mock_cuda.job import RANK_3_OF_8, Job, plausible_nonzero, recipe
from tests.mock_cuda.memory import peaks
from tests.mock_cuda.runner import environment
from tests.rig.waiting import wait_for
from trainer import devices
from trainer.config.settings import Settings
from trainer.distributed.grad_sync import GradientSync
from trainer.distributed.routes import Route
from trainer.training import self_check
from trainer.tuned.parts import Part, Tuning

STEPS = 2
# The tuned parts that change what streams do. The others only take time to compile.
UNCOMPILED = Tuning(
    frozenset({Part.TARGET_ATTENTION, Part.CAST_WEIGHTS}), spread_weights=True, flex=False
)


def small_job(targets, drafters, tuning=None, rank_env=None, **flags):
    settings = {"batch_tokens": 256, "anchors": 16, "drafter_layers": 2, "batches_per_step": 4}
    settings |= {"target_devices": targets.split(","), "drafter_devices": drafters.split(",")}
    job = Job(Settings(**settings | flags), rank_env, qwen3.SMALL)
    job.change_plan(tuning=tuning or job.plan.tuning)
    return job


def observe(job):
    with plausible_nonzero():
        with counters.compiles() as early, peaks(job.gpus) as warm_up:
            job.warm_up()
        before = counters.take()
        with counters.compiles() as late, peaks(job.gpus) as run, races.watching():
            _train(job)
    during = counters.take()
    return SimpleNamespace(
        gpus=job.gpus,
        parts=[part.name for part in job.plan.tuning.parts],
        contexts=counters.contexts(),
        warm_up_gib=list(warm_up.values()),
        run_gib=list(run.values()),
        retries=sum(torch.cuda.memory_stats(gpu)["num_alloc_retries"] for gpu in job.gpus),
        warm_up_compiles=early,
        late_compiles=late,
        kernels=during.kernels,
        replayed=during.replayed,
        routes=list(during.copies),
        races=list(during.races),
        wrong_gpu=list(before.wrong_gpu + during.wrong_gpu),
        bad_captures=list(before.bad_captures + during.bad_captures),
    )


def _train(job):
    """Let the threads run in the order that needs the most memory, and hides the fewest races."""
    # One step more, so that the targets still work during validation.
    with job.running(STEPS + 1):
        for _ in range(STEPS):
            wait_for(lambda: _targets_are_ahead(job.pipeline), seconds=300)
            with _late_drafters():
                job.step()
            job.validate()


def _targets_are_ahead(pipeline):
    pipeline._threads.check()
    alive = {thread.name for thread in threading.enumerate()}
    return all(
        any(queue.full() for queue in queues) or f"target-{index}" not in alive
        for index, queues in enumerate(pipeline._tapped)
    )


@contextmanager
def _late_drafters():
    """A drafter waits for its GPU to read its sums. If it did so early, no sum could race."""
    summing, start, tolist = threading.Event(), GradientSync.start, torch.Tensor.tolist

    def start_and_release(*arguments):
        start(*arguments)
        summing.set()

    def late_tolist(tensor):
        if threading.current_thread().name.startswith("drafter"):
            summing.wait()
        return tolist(tensor)

    with (
        patch.object(GradientSync, "start", start_and_release),
        patch.object(torch.Tensor, "tolist", late_tolist),
    ):
        try:
            yield
        finally:
            summing.set()


def check_itself(job):
    """Run the self-check with its comparisons off, so that only an exception can fail a part."""
    delivers = Route.delivers
    with (
        patch.object(self_check, "_LIMIT", float("inf")),
        patch.object(Route, "delivers", lambda route: delivers(route) or True),
        plausible_nonzero(),
    ):
        job.plan = self_check.self_check(job.model, job.drafter.config, next(job.batches), job.plan)


def in_a_new_process(scenario, card="h100", **arguments):
    command = [sys.executable, __file__, scenario.__name__, json.dumps(arguments)]
    printed = subprocess.check_output(command, env=environment(card))
    return SimpleNamespace(**json.loads(printed))


def shipped_recipe(name, checked=False, **flags):
    job = Job(recipe(name, **flags), RANK_3_OF_8 if name.endswith("ranks") else None)
    if checked:
        check_itself(job)
    return observe(job)


def rank_without_device_guards():
    with patch.object(devices, "current", lambda _: torch.cuda.device(-1)):
        return observe(small_job("cuda:0", "cuda:0", UNCOMPILED, RANK_3_OF_8, batches_per_step=16))


if __name__ == "__main__":
    print(json.dumps(vars(globals()[sys.argv[1]](**json.loads(sys.argv[2])))))
