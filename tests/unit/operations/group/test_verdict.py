"""Which member of a group is blamed."""

import time
from types import SimpleNamespace

import pytest

from dflashctl.agent.common.errors import HostError, NotFound
from dflashctl.agent.logs.failures import finding
from dflashctl.operations.group.members import Answer
from dflashctl.operations.group.verdict import Verdicts


def member(state, cause=None, ago=0, lead=0):
    clock = time.time() + lead
    return {
        "tag": "tl",
        "state": state,
        "findings": [finding(cause, "")] if cause else [],
        "member": {"launch": "one"},
        "restarts": 0,
        "clock": clock,
        "failed_at": clock - ago if cause else None,
    }


def combined(a, b):
    verdicts = Verdicts([SimpleNamespace(config=SimpleNamespace(name=name)) for name in "ab"])
    verdicts.note("a", a)
    if isinstance(b, dict):
        verdicts.note("b", b)
    else:
        verdicts.answers["b"] = Answer("b", None, b)
    return verdicts.combined()


@pytest.mark.parametrize(
    ("a", "b", "state"),
    [
        # b failed first, though its clock, an hour ahead, says later.
        (member("failed", "exception", 5), member("failed", "cuda-oom", 9, 3600), "failed"),
        (member("failed", "exception", 5, -3600), member("failed", "cuda-oom", 9), "failed"),
        (member("failed", "nccl-timeout", 9), member("failed", "killed", 1), "failed"),
        (member("failed", "nccl-timeout", 9), member("stalled", "stalled", 1), "failed"),
        (member("stalled", "stalled", 9), member("degraded", "thread-died", 1), "degraded"),
        (member("failed", "peer-lost"), member("lost", "lost"), "failed"),
        (member("failed", "peer-lost"), member("stopped"), "failed"),
        (member("failed", "nccl-timeout"), member("running"), "failed"),
        (member("stalled", "stalled"), HostError("down"), "stalled"),
    ],
)
def test_b_is_blamed(a, b, state):
    found = combined(a, b)
    assert (found["blamed"]["host"], found["state"]) == ("b", state)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (member("stalled", "stalled", 9), member("stalled", "stalled", 8)),
        (member("stalled", "stalled"), member("running")),
        (member("failed", "nccl-timeout", 9), member("failed", "nccl-timeout", 8)),
    ],
)
def test_where_each_may_be_waiting_for_the_other_nobody_is_blamed(a, b):
    found = combined(a, b)
    assert (found["blamed"], found["state"]) == (None, a["state"])


@pytest.mark.parametrize("b", [member("stopped"), NotFound("the tag tl has no run here")])
def test_half_a_run_is_a_warning(b):
    assert [one["id"] for one in combined(member("running"), b)["findings"]] == ["runs-differ"]
