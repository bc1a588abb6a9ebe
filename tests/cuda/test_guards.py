"""Each check on the mock fails when the guard that it covers is removed."""

import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.cuda.observed import (
    UNCOMPILED,
    in_a_new_process,
    observe,
    rank_without_device_guards,
    small_job,
)
from tests.mock_cuda import counters
from tests.mock_cuda.job import RANK_3_OF_8, Job, recipe
from trainer.distributed import grad_sync
from trainer.training import pipeline
from trainer.tuned import target
from trainer.tuned.graph import Graph
from trainer.tuned.parts import Part

pytestmark = pytest.mark.xdist_group("rtx6000")

Stream, Event = torch.cuda.Stream, torch.cuda.Event


def remove(monkeypatch, owner, method, caller):
    """Make a method do nothing when a function of this name calls it."""
    original = getattr(owner, method)

    def skipping(*arguments):
        if sys._getframe(1).f_code.co_name != caller:
            original(*arguments)

    monkeypatch.setattr(owner, method, skipping)


def taps():
    return small_job("cuda:0", "cuda:1", UNCOMPILED)


def threads():
    return small_job("cuda:0", "cuda:1,cuda:2", UNCOMPILED)


def staged():
    job = threads()
    job.change_plan(staged_routes=frozenset(job.plan.gpu_pairs))
    return job


def rank():
    return small_job("cuda:0", "cuda:0", UNCOMPILED, RANK_3_OF_8, batches_per_step=16)


GUARDS = {
    "a drafter waits for its taps": (taps, Stream, "wait_event", "wait"),
    "taps are kept until they have left": (taps, torch.Tensor, "record_stream", "start"),
    "a copy waits for its source": (threads, Stream, "wait_event", "start"),
    "a gradient is kept until it is added": (threads, torch.Tensor, "record_stream", "wait"),
    "the optimizer waits for the sums": (threads, Stream, "synchronize", "finish"),
    "a step waits for its weights": (threads, Event, "synchronize", "share_weights"),
    "a staged copy waits for its first half": (staged, Stream, "wait_stream", "start"),
    "a collective waits for its input": (rank, Stream, "wait_event", "run"),
    "a rank waits for a collective": (rank, Stream, "synchronize", "run"),
}


@pytest.mark.parametrize("job", [taps, threads, staged, rank])
def test_with_every_guard_these_jobs_pass(job):
    run = observe(job())
    assert run.races == []
    assert all(x <= limit for x, limit in zip(run.run_gib, run.warm_up_gib, strict=True))


@pytest.mark.parametrize("guard", GUARDS)
def test_streams_race_unless(guard, monkeypatch):
    job, *call = GUARDS[guard]
    remove(monkeypatch, *call)
    assert observe(job()).races


@pytest.mark.parametrize("job", [threads, rank])
def test_streams_race_unless_a_sum_waits_for_the_backward_pass(job, monkeypatch):
    monkeypatch.setattr(grad_sync, "mark", lambda _: None)
    assert observe(job()).races


def test_a_drafter_that_is_too_large_does_not_fit():
    with pytest.raises(torch.OutOfMemoryError):
        Job(recipe("qwen3-8b", drafter_layers=40))


def test_without_headroom_the_run_needs_more_memory_than_the_warm_up(monkeypatch):
    monkeypatch.setattr(pipeline, "headroom", lambda *_: [])
    run = observe(taps())
    assert run.run_gib[1] > run.warm_up_gib[1]


def test_without_padded_edges_the_target_compiles_late(monkeypatch):
    tuning = replace(UNCOMPILED, parts=UNCOMPILED.parts | {Part.TARGET_LAYERS}, backend="eager")
    assert observe(small_job("cuda:0", "cuda:0", tuning)).late_compiles == []
    monkeypatch.setattr(target, "pad", lambda edges, *_, **__: edges)
    assert "target-0" in observe(small_job("cuda:0", "cuda:0", tuning)).late_compiles


def test_without_device_guards_a_rank_opens_a_context_on_the_first_gpu():
    assert in_a_new_process(rank_without_device_guards).contexts == [0, 3]


def test_without_device_guards_a_compiled_kernel_runs_on_the_wrong_gpu(monkeypatch):
    compiled, x = UNCOMPILED.compile(torch.sin), torch.ones(8, device="cuda:1")
    compiled(x)
    assert not counters.take().wrong_gpu
    monkeypatch.setattr(torch.cuda, "_DeviceGuard", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    compiled(x)
    assert counters.take().wrong_gpu


def test_a_graph_cannot_hold_a_wait_for_the_gpu():
    def forward(ids, *_):
        torch.cuda.current_stream(ids.device).synchronize()
        return ids + 1

    Graph(forward, torch.zeros(8, device="cuda:0"))
    assert list(counters.take().bad_captures) == ["a sync"]
