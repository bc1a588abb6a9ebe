"""When a lost GPU is a run's error, and which forecasts outlast the run."""

import pytest

from dflashctl.agent.health.machine import with_machine_findings
from dflashctl.agent.health.supervisor_state import initial_state
from dflashctl.agent.logs.failures import finding


@pytest.mark.parametrize(
    ("state", "in_use", "error", "severity"),
    [
        ("running", True, None, "warning"),
        ("stalled", True, "stalled", "error"),
        ("failed", True, "exit-code", "error"),
        ("failed", False, "gpu-library-error", "error"),
        ("failed", False, "missing-module", "warning"),
    ],
)
def test_a_lost_gpu(state, in_use, error, severity):
    supervision = initial_state(0) | {"lost_gpu": {"message": "gone", "in_use": in_use}}
    found = with_machine_findings([finding(error, "it broke")] if error else [], supervision, state)
    lost = found[0 if severity == "error" else -1]
    assert (lost["id"], lost["severity"], lost["evidence"]) == ("gpu-lost", severity, "observed")
    assert with_machine_findings(found, supervision, state) == found


@pytest.mark.parametrize(
    ("state", "error", "kept"),
    [
        ("degraded", "thread-died", ["disk-filling", "gpu-memory-growing"]),
        ("failed", "cuda-oom", ["gpu-memory-growing"]),
        ("failed", "exit-code", []),
    ],
)
def test_a_forecast_outlasts_only_the_run_that_it_explains(state, error, kept):
    warnings = [finding(kind, kind) for kind in ("disk-filling", "gpu-memory-growing")]
    supervision = initial_state(0) | {"warnings": warnings}
    found = with_machine_findings([finding(error, "it broke")], supervision, state)
    assert [one["id"] for one in found] == [error, *kept]
