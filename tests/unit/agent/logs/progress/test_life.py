"""Which output shows that a job still works, after its steps have stopped."""

import pytest

from dflashctl.agent.logs.analyzer import LogAnalyzer
from tests.unit.agent.logs.progress.formats import written


def last_sign_of_life(line, pattern=None, total=99):
    """Print ten steps, and then this line once a second for a minute."""
    analyzer = LogAnalyzer(pattern)
    analyzer.feed(written(f"step=<S>/{total} loss=<L>", range(1, 11)), 0)
    for n in range(1, 61):
        analyzer.feed(line.format(n=n, lap=n % 10, rank=n % 8, old=10 - n % 2) + "\n", n)
    return analyzer.tracker.moved


@pytest.mark.parametrize("pattern", [None, r"^step=(?P<step>\d+)"])
@pytest.mark.parametrize(
    "line",
    [
        "eval {n}/100 accuracy=0.{n}",
        "[val] step {n}/100 acc=0.5",
        "eval batch {n}/100 val_loss=2.{n}",
        "RL step {n}/100 reward=0.3 policy_loss=1.2",
        "Evaluating:  1%|#| {n}/100 [00:01<09:00, 1.00it/s]",
        "Predicting: {n}it [00:01, 1.00it/s]",
        "model.bin:  1%|#| 1.{n:02}G/9.00G [00:01<09:00, 9.0MB/s]",
        "validation step {n}",
        "scored prompt {n} of 500",
        "[rank{rank}] wrote shard [{n}/64]",
        "Epoch(val) [1][{n}/500]  eta: 0:00:09",
        "held-out: loss 2.{n:02}",
        "task {lap}/10",
    ],
)
def test_a_counter_that_moves_is_life(line, pattern):
    assert last_sign_of_life(line, pattern) >= 59


@pytest.mark.parametrize("total", [10, 99])
@pytest.mark.parametrize(
    "line",
    [
        "[rank{rank}] heartbeat step={old}",
        "[rank{rank}] step={old} loss=2.{rank}",
        "2031-01-02 03:04:{n:02} best loss 2.00",
        "03:04:{n:02} last loss: 2.00, idle for {n}.5 s",
        "01/{n:02} 03:04:05 still here",
        "Evaluating:  7%|#| 7/100 [00:{n:02}<09:00, 1.00it/s]",
        "Epoch 1:  7%|#| 7/100 [00:{n:02}<09:00, 1.00it/s, loss=2.5]",
        "eval 7/100 val_loss=2.5 elapsed={n}.0",
        "waiting for the lock, {n}/600",
        "no answer for {n}/600 s",
        "connection refused, retry {n}/100",
        "GPU memory: {n}/80 GiB",
        "alive {n}",
    ],
)
def test_clocks_and_repeats_are_not_life(line, total):
    assert last_sign_of_life(line, total=total) <= 9
