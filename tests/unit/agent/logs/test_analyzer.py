"""What the log analyzer counts as broken, and what it records."""

import pytest

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import is_degraded
from tests.unit.agent.health.test_stalls import Job


@pytest.mark.parametrize(
    "line", ["\rEpoch 0: 1%|#| {}/5001 [00:01<09:00, 1.0it/s, loss=nan]\r", "[rank{}] loss=nan\n"]
)
def test_a_nan_with_no_step_of_its_own_must_last_a_minute(line):
    job = Job().wait(50, busy=True, says=line)
    assert not is_degraded(job.analyzer)
    assert is_degraded(job.wait(20, busy=True, says=line).analyzer)


@pytest.mark.parametrize(
    "line",
    [
        'Exception in thread "main" java.lang.NullPointerException    at Main.main(Main.java:4)',
        "generated: how to catch an Exception in thread pools:",
    ],
)
def test_sample_text_kills_no_thread(line):
    assert not is_degraded(Job().train(3).wait(1, busy=True, says=line + "\n").train(3).analyzer)


def test_no_secret_stays_in_what_is_recorded():
    analyzer = LogAnalyzer(secrets=["hunter2hunter2"])
    analyzer.feed("eval loss=1.2 pushed with hunter2hunter2\n", 1)
    analyzer.feed("upload with hunter2hunter2 failed: Traceback (most recent call last):\n", 2)
    analyzer.feed("Exception in thread hunter2hunter2:\n", 3)
    assert "hunter2" not in repr([analyzer.tracker, analyzer.tracebacks, analyzer.errors])
