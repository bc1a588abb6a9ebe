"""Which failures are restarted, and when the supervisor gives up."""

import pytest

from dflashctl.agent.health.supervisor_state import initial_state
from dflashctl.agent.logs.failures import finding
from dflashctl.agent.logs.progress.tracker import ProgressTracker
from dflashctl.agent.supervisor.restarts import Restarts


def refusals(most, *attempts, oom_kills=0):
    """For each attempt, given as its errors and its last step, why no restart follows."""
    restarts, supervision = Restarts(most), initial_state(0) | {"oom_kills": oom_kills}
    for kinds, step in attempts:
        errors = [finding(kind, "") for kind in kinds.split()]
        yield (
            restarts.refusal(errors, ProgressTracker(step=step, headway=step), supervision),
            restarts.delay(),
        )
        supervision["restarts"].append(errors[0]["id"])


@pytest.mark.parametrize(
    ("kinds", "cured"),
    [
        *((kinds, True) for kinds in ("stalled", "killed", "fx-trace-race cuda-oom exception")),
        *((kinds, False) for kinds in ("exception", "exit-code", "diverged")),
        ("device-assert nccl-timeout", False),
        ("thread-died bad-checkpoint", False),
    ],
)
def test_only_what_a_restart_can_cure_is_restarted(kinds, cured):
    [(refusal, _)] = refusals(3, (kinds, 5))
    assert (refusal is None) == cured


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
