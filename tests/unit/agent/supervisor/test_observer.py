"""Facts from several processes, sent over the real socket, become one run's observations."""

import json
import math
import socket

import pytest

from dflashctl.agent.common.messages import MAX_METRICS
from dflashctl.agent.health.evidence import Evidence
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.supervisor.observer import Observer


class Job:
    def __init__(self):
        self.observer, self.now, self.sockets = Observer(["s3cr3t-t0k3n"]), 1000.0, {}

    def send(self, *facts, rank=None):
        if rank not in self.sockets:
            self.sockets[rank] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self.sockets[rank].connect(f"\0{self.observer.receiver.name}")
            facts = ({"kind": "hello", "rank": rank, "nested": rank is not None}, *facts)
        self.sockets[rank].send(json.dumps(facts).encode())
        return self.look()

    def end(self, rank=None):
        self.sockets.pop(rank).close()
        return self.look()

    def look(self):
        self.now += 1
        self.observer.look(self.now, self.observer.seen.progressed)
        return self.observer.seen


@pytest.fixture
def job():
    job = Job()
    yield job
    for one in job.sockets.values():
        one.close()


def step(number, counter="optimizer", total=None):
    return {"kind": "step", "counter": counter, "step": number, "total": total}


def logged(number, **values):
    loss = "loss" if "loss" in values else None
    return {"kind": "metrics", "step": number, "values": values, "loss": loss}


def test_the_lowest_rank_gives_the_step_and_the_metrics(job):
    job.send(step(7), rank=1)
    job.send(step(5), logged(5, loss=1.0), rank=0)
    seen = job.send(step(8), logged(8, loss=9.0), rank=1)
    assert (seen.step, seen.metrics, seen.last_progress) == (5, {"loss": 1.0}, job.now)
    job.end(rank=0)
    assert job.send(step(4), rank=1).step == 5


def test_a_frameworks_step_outranks_the_optimizers_until_its_process_ends(job):
    assert job.send(step(1), step(501, "framework", 600), step(2)).step == 501
    job.end()
    seen = job.send(step(1))
    assert (seen.step, seen.total) == (1, None)


@pytest.mark.parametrize(
    ("counter", "pattern", "expected"),
    [
        ("optimizer", None, (41, "log")),
        ("logger", None, (41, "log")),
        ("framework", None, (7, "hook")),
        ("framework", r"step=(?P<step>\d+)", (41, "pattern")),
    ],
)
def test_which_step_is_the_runs(job, counter, pattern, expected):
    analyzer = LogAnalyzer(pattern)
    analyzer.feed("step=40 loss=2.1\nstep=41 loss=2.0\n", job.now)
    progress = Evidence(analyzer, job.send(step(7, counter))).progress
    assert (progress["step"], progress["source"]) == expected


def test_only_a_training_loss_that_stays_nan_is_divergence(job):
    def diverged(*facts):
        return Evidence(LogAnalyzer(), job.send(*facts)).diverged()

    assert not diverged(*(logged(n, loss=1.0, val_loss=math.nan) for n in range(1, 9)))
    assert not diverged(*(logged(n, loss=math.nan) for n in range(9, 13)))
    assert diverged(logged(13, loss=math.inf))
    assert job.observer.seen.metrics == {"loss": None, "val_loss": None}
    assert not diverged(logged(14, loss=3.0))


def test_metrics_are_bounded_and_their_names_are_masked(job):
    job.send(logged(1, **{"key/s3cr3t-t0k3n\x1b[31m": 1.0}))
    job.send(logged(1, **{f"layer{n}": 1.0 for n in range(2 * MAX_METRICS)}))
    for first in range(1, 5000, 500):
        seen = job.send(*(logged(n, layer0=1.0) for n in range(first, first + 500)))
    curves = job.observer.curves.points()
    assert (len(seen.metrics), len(curves), next(iter(curves))) == (200, 200, "key/***")
    assert (len(curves["layer0"]) <= 1001, curves["layer0"][-1]) == (True, (5000, 1.0))


def test_a_curve_drops_what_a_restart_does_again_and_counts_on_through_a_second_phase(job):
    job.send(*(logged(n, loss=9.0) for n in (1, 2, 3)))
    job.observer.begin_attempt()
    job.send(logged(2, loss=5.0), logged(3, loss=4.0), logged(1, loss=1.0))
    assert job.observer.curves.points()["loss"] == [(1, 9.0), (2, 5.0), (3, 4.0), (4, 1.0)]


def test_malformed_facts_are_ignored(job):
    job.send({"kind": "step"}, {"kind": "new"}, 5, step("x"), logged(1, loss="x"), step(math.inf))
    job.sockets[None].send(b"\xff{")
    assert job.send(step(3)).step == 3
