"""A rank that dies or hangs ends all ranks, and the logs tell the cause from its consequences."""

import ctypes
import itertools
import os
import pkgutil
import re
import signal
import threading
import time
from functools import partial

import pytest

from tests.trainer.helpers import forked_ranks


def on_call(function, number, act):
    owner, _, name = function.rpartition(".")
    original, calls = pkgutil.resolve_name(function), itertools.count(1)

    def faulty(*args, **kwargs):
        if next(calls) == number:
            act()
        return original(*args, **kwargs)

    setattr(pkgutil.resolve_name(owner), name, faulty)


def run_out_of_memory():
    raise MemoryError("no room")


def wait_forever():
    threading.Event().wait()


def wait_with_the_interpreters_lock():
    ctypes.PyDLL(None).sleep(1000)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def three_ranks(job, function, number, act, **options):
    """The log of the last, which is at fault, and those of the others."""
    faults = {2: partial(on_call, function, number, act)}
    *peers, faulty = forked_ranks.run(job, [{}] * 3, faults=faults, steps=10_000, **options)
    for rank, peer in enumerate(peers):
        assert peer.code == 1
        consequence = rf"\[rank{rank}\]: error: (lost a|timed out waiting for a) peer rank while "
        assert re.match(consequence, peer.log.splitlines()[-2]), peer.log
        assert not re.search("Traceback|Stack of", peer.log)
    return faulty, peers


def test_a_thread_that_fails_ends_every_rank(job):
    faulty, _ = three_ranks(job, "trainer.training.replica.backpropagate", 4, run_out_of_memory)
    assert faulty.code == 1
    assert "[rank2]: Exception in thread drafter-0:\n[rank2]: Traceback" in faulty.log
    assert "[rank2]: MemoryError: no room\n[rank2]: error: thread drafter-0 failed" in faulty.log


def test_a_failure_while_measuring_starts_no_save_that_the_others_would_misread(job):
    due = {"held_out_rows": 2, "held_out_every": 2, "checkpoint_every": 2}
    faulty, _ = three_ranks(job, "trainer.training.loop.measure", 2, run_out_of_memory, **due)
    assert (faulty.code, faulty.log.splitlines()[-1]) == (1, "[rank2]: MemoryError: no room")
    assert os.listdir(job.output / "checkpoints") == ["step-00000002"]


def test_a_rank_that_cannot_read_its_data_ends_the_others(job, tmp_path):
    first, second = forked_ranks.run(job, [{}, {"data": tmp_path / "missing.jsonl"}])
    assert (second.code, "[rank1]: error: cannot read " in second.log) == (2, True)
    assert (first.code, "[rank0]: error: lost a peer rank" in first.log) == (1, True)


@pytest.mark.parametrize(
    ("function", "call", "limit", "thread"),
    [
        ("trainer.training.replica.backpropagate", 4, {"rank_timeout": 4}, "drafter-0"),
        ("trainer.training.pipeline.Pipeline.warm_up", 1, {"start_timeout": 6}, "MainThread"),
    ],
)
def test_a_rank_that_hangs_shows_where(job, function, call, limit, thread):
    faulty, _ = three_ranks(job, function, call, wait_forever, **limit)
    ((name, seconds),) = limit.items()
    stacks = dict(part.split(":", 1) for part in faulty.log.split("Stack of thread ")[1:])
    assert (faulty.code, "in wait_forever" in stacks[thread]) == (1, True)
    assert faulty.log.splitlines()[-2:] == [
        f"[rank2]: error: this rank hung: it has not synchronized with the others for {seconds} s",
        f"[rank2]:   the stacks above show where; if it was only slow, "
        f"raise --{name.replace('_', '-')}",
    ]


def test_a_rank_that_hangs_with_the_interpreters_lock_shows_where(job):
    act = wait_with_the_interpreters_lock
    faulty, _ = three_ranks(job, "trainer.training.replica.backpropagate", 4, act, rank_timeout=4)
    assert (faulty.code, f"in {act.__name__}" in faulty.log) == (1, True)


def restarted(count, delay):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(count)
    time.sleep(delay)


def test_restarted_ranks_do_not_dial_the_dead_ones_in_torchruns_store(job):
    """Each rank is late once, so that the other looks for its address before it is there."""
    store = forked_ranks.new_store()
    for count, delays in enumerate([(0, 0), (1, 0), (0, 1)]):
        faults = {rank: partial(restarted, count, delay) for rank, delay in enumerate(delays)}
        forked_ranks.train(job, [{}, {}], node_size=2, faults=faults, store=store, steps=count + 1)
    assert job.column("step") == [1, 2, 3]


def test_the_peers_of_a_frozen_rank_time_out(job):
    options = {"rank_timeout": 4, "stuck": [2]}
    faulty, peers = three_ranks(job, "trainer.training.replica.backpropagate", 4, freeze, **options)
    assert faulty.code is None
    timed_out = "timed out waiting for a peer rank while summing gradients: no answer in 5 s"
    assert any(timed_out in peer.log for peer in peers)
