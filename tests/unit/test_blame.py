"""Which member of a group is blamed."""

import time
from types import SimpleNamespace

import pytest

from dflashctl.agent.errors import HostError
from dflashctl.agent.logs.diagnosis import finding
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
        (member("stalled", "stalled"), None, "stalled"),
    ],
)
def test_b_is_blamed(a, b, state):
    verdicts = Verdicts([SimpleNamespace(config=SimpleNamespace(name=name)) for name in "ab"])
    verdicts.note("a", a)
    if b:
        verdicts.note("b", b)
    else:
        verdicts.answers["b"] = Answer("b", None, HostError("down"))
    combined = verdicts.combined()
    assert (combined["blamed"]["host"], combined["state"]) == ("b", state)
