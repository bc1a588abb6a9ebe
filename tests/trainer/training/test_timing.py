import itertools
import pkgutil
import time
from types import SimpleNamespace

import pytest

from trainer.training import pipeline, timing
from trainer.training.timing import Times, advice

WATCHES = ("data_wait", "target_wait", "drafter_wait")


@pytest.mark.parametrize(
    ("slow", "idle", "message"),
    [
        (
            "trainer.data.packing.pack",
            ["data_wait", "drafter_wait"],
            "reading data is the bottleneck",
        ),
        (
            "trainer.target.hidden_states.Taps.__call__",
            ["drafter_wait"],
            "the targets are the bottleneck",
        ),
        (
            "trainer.training.replica.backpropagate",
            ["target_wait"],
            "the drafters are the bottleneck",
        ),
    ],
)
def test_waits_are_recorded_and_the_slow_part_named(job, monkeypatch, capsys, slow, idle, message):
    """The clock ticks once in each of 8 steps, while the slow part works and the others are idle.

    So the machine's speed plays no part.
    """
    original, running = pkgutil.resolve_name(slow), pipeline.Pipeline.running
    started, steps, ticks = [], itertools.count(1), []

    def settled(line, step):
        blocked = "target_wait" not in idle or line._tapped[0][0].full()
        waiting = [name for name in WATCHES if getattr(line, f"_{name}")._waiting]
        return line._steps_requested == step and blocked and waiting == idle

    def slowly(*args):
        if started and (step := next(steps)) <= 8:
            while not settled(started[0], step):
                time.sleep(0.001)
            ticks.append(step)
        return original(*args)

    def noted(line, *args):
        started.append(line)
        return running(line, *args)

    clock = SimpleNamespace(perf_counter=lambda: len(ticks) + time.perf_counter() * 1e-6)
    monkeypatch.setattr(pipeline.Pipeline, "running", noted)
    monkeypatch.setattr(slow, slowly)
    monkeypatch.setattr(timing, "_WINDOW_STEPS", 4)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(pipeline, "time", clock)
    assert job.run(steps=15, batches_per_step=1) == 0
    assert [round(x) for x in job.column("step_s")] == [1] * 8 + [0] * 7
    for name in WATCHES:
        assert round(sum(job.column(f"{name}_s"))) == 8 * (name in idle)
    assert capsys.readouterr().err.count(f"advice: {message}") == 1


def test_a_balanced_run_gets_no_advice():
    assert advice([Times(1.0, data_wait_s=0.0, target_wait_s=0.3, drafter_wait_s=0.1)]) is None


def test_waiting_for_ranks_is_not_blamed_on_the_drafters(capsys):
    adviser = timing.Adviser()
    for _ in range(20):
        adviser.observe(timing.Times(1.0, 0.0, target_wait_s=0.9, drafter_wait_s=0.0), 0.5)
    assert capsys.readouterr().err.startswith(
        "advice: this rank waits for the network or a slower rank 50% of the time"
    )


@pytest.mark.parametrize(
    ("target_wait", "exchange", "name"),
    [(0.7, 0.0, "drafters"), (0.7, 0.2, None), (0.7, 0.3, "exchange")],
)
def test_copies_between_the_drafters_are_no_reason_for_more_drafters(target_wait, exchange, name):
    found = advice([Times(1.0, 0.0, target_wait, 0.0, exchange_s=exchange)])
    assert (found and found[0]) == name
