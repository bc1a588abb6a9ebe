"""When a job is stopped for a member that has left, over an hour of a run's clock."""

from types import SimpleNamespace

import pytest

from dflashctl.agent.health.evidence import Evidence
from dflashctl.agent.health.observations import Observations
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.supervisor.group_link import Departure
from dflashctl.agent.supervisor.group_watch import GroupWatch

LEAVES_AT = 100


def stopped_at(how, last_step):
    """The second at which a job is stopped that steps each second until `last_step`, and idles."""
    run, seen = SimpleNamespace(member=None), Observations()
    monitor = SimpleNamespace(evidence=Evidence(LogAnalyzer(), seen), job=set)
    watch = GroupWatch(run, {"policy": {}, "stop_timeout": 60}, monitor)
    watch._link = link = SimpleNamespace(keep=lambda: None, departure=None)
    for now in range(1, 3600):
        run.now = lambda now=now: now
        seen.moved = seen.last_progress = min(now, last_step)
        link.departure = Departure("b", how) if now >= LEAVES_AT else None
        if watch.waits_in_vain():
            return now
    return None


@pytest.mark.parametrize("how", ["failed", "unreachable"])
def test_a_job_that_has_long_gone_on_without_the_member_may_pause(how):
    assert stopped_at(how, last_step=50) == LEAVES_AT + 10
    assert stopped_at(how, last_step=LEAVES_AT + 20) == LEAVES_AT + 30
    assert stopped_at(how, last_step=LEAVES_AT + 600) is None
