"""Which failures are restarted, and when the supervisor gives up."""

import pytest

from dflashctl.agent.health.evidence import Evidence
from dflashctl.agent.health.observations import Observations
from dflashctl.agent.health.supervisor_state import initial_state
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.failures import finding
from dflashctl.agent.supervisor.restarts import Restarts


def after(steps):
    analyzer = LogAnalyzer()
    for step in range(1, steps + 1):
        analyzer.feed(f"step={step}/100 loss=2.{step}\n", step)
    return Evidence(analyzer, Observations())


def refusals(most, *attempts, oom_kills=0, exited_0=False):
    """For each attempt, given as its errors and its last step, why no restart follows."""
    restarts, supervision = Restarts(most), initial_state(0) | {"oom_kills": oom_kills}
    for kinds, step in attempts:
        errors = [finding(*f"{kind}:".split(":")[:2]) for kind in kinds.split()]
        yield restarts.refusal(errors, after(step), supervision, exited_0), restarts.delay()
        supervision["restarts"].append(errors[0]["id"])


@pytest.mark.parametrize(
    ("kinds", "cured"),
    [
        *((kinds, True) for kinds in ("stalled", "killed", "fx-trace-race cuda-oom exception")),
        ("diverged", False),
        ("device-assert nccl-timeout", False),
        ("thread-died bad-checkpoint", False),
    ],
)
def test_only_what_a_restart_can_cure_is_restarted(kinds, cured):
    [(refusal, _)] = refusals(3, (kinds, 5))
    assert (refusal is None) == cured


@pytest.mark.parametrize("kind", ["exception", "exit-code"])
@pytest.mark.parametrize(("steps", "restarted"), [(0, False), (1, False), (5, True)])
def test_an_unknown_error_is_restarted_only_after_real_progress(kind, steps, restarted):
    [(refusal, _)] = refusals(3, (kind, steps))
    assert (refusal is None) == restarted


@pytest.mark.parametrize(
    ("second", "restarted"),
    [
        (("exception:KeyError_7", 5), False),
        (("exception:KeyError_8", 4), False),
        (("exception:KeyError_7", 6), True),
        (("exception:OSError", 5), True),
    ],
)
def test_the_same_error_at_no_later_step_is_not_restarted(second, restarted):
    _, (refusal, _) = refusals(9, ("exception:KeyError_7", 5), second)
    assert refusal is None if restarted else "the same error came back" in refusal


def test_a_command_that_did_all_of_its_steps_and_exited_0_is_not_run_again():
    [(refusal, _)] = refusals(3, ("thread-died", 100), exited_0=True)
    assert "did all of its steps" in refusal


def test_an_oom_kill_is_not_restarted():
    [(refusal, _)] = refusals(3, ("killed", 5), oom_kills=1)
    assert "ran out of RAM" in refusal


def test_an_illegal_access_is_restarted_once():
    found = [refusal for refusal, _ in refusals(9, ("illegal-access", 5), ("illegal-access", 50))]
    assert found == [None, "illegal-access came back after a restart"]


def test_restarts_back_off_and_give_up_unless_the_job_gets_further():
    found = list(refusals(99, *(("stalled", step) for step in (5, 5, 0, 9, 9, 9, 9))))
    assert [delay for _, delay in found] == [2, 4, 8, 2, 4, 8, 16]
    assert [refusal for refusal, _ in found] == [None] * 6 + [
        "3 restarts in a row got no further than before"
    ]
