"""The verdicts that only a GPU can provoke, judged from facts that are written out."""

from pathlib import Path

import pytest

from dflashctl.config.load import HostConfig
from dflashctl.config.settings import Settings
from dflashctl.host.connection import Host
from dflashctl.operations.doctor.context import Checkup
from dflashctl.operations.doctor.gpu import judge_cuda
from dflashctl.operations.doctor.torch_stack import cuda_build

CUDA = {"load_error": None, "code": 0, "name": "CUDA_SUCCESS", "devices": 2, "version": 12040}
TORCH = {
    "version": "2.11.0",
    "cuda": "12.8",
    "available": True,
    "warning": "",
    "architectures": ["sm_80", "sm_90a"],
    "capabilities": [86, 90],
}


@pytest.fixture
def visit():
    host = Host(HostConfig("lab", Path(), Settings(container=200)), print)
    return Checkup(
        host,
        timeout=1,
        job={"python": "python3", "env": {}, "secrets": []},
        container={},
        python={"path": "/opt/venv/bin/python", "modules": ["pip"]},
        driver={"version": "550.54.14"},
        has_gpu=True,
        states={"devices": "ok"},
    )


@pytest.mark.parametrize(
    ("code", "env", "fix"),
    [
        (100, {"CUDA_VISIBLE_DEVICES": "9"}, "correct CUDA_VISIBLE_DEVICES"),
        (100, {}, "look for Xid"),
        (802, {}, "systemctl start nvidia-fabricmanager"),
        (803, {}, "NVIDIA-Linux-x86_64-550.54.14.run"),
    ],
)
def test_a_cuinit_that_fails(visit, code, env, fix):
    visit.job["env"] = env
    verdict = judge_cuda(visit, CUDA | {"code": code})
    assert (verdict.state, visit.cuda) == ("error", None)
    assert fix in verdict.fix


def test_a_cuinit_that_fails_for_a_cause_that_is_known(visit):
    visit.states["libraries"] = "error"
    assert judge_cuda(visit, CUDA | {"code": 100}).fix == "fix `libraries` first"


@pytest.mark.parametrize(
    ("facts", "state", "text"),
    [
        ({}, "ok", "is built for CUDA 12.8"),
        ({"cuda": "13.0", "available": False}, "error", "the driver runs only CUDA 12"),
        ({"available": False, "warning": "why"}, "error", "finds no GPU. why"),
        ({"capabilities": [75, 90, 120]}, "error", "no kernels for sm_75, sm_120"),
        ({"capabilities": [120], "architectures": ["compute_90"]}, "ok", "CUDA 12.8"),
    ],
)
def test_a_cuda_build_of_torch(visit, facts, state, text):
    assert judge_cuda(visit, CUDA).message == "cuInit finds 2 GPUs; CUDA 12.4"
    visit.torch = TORCH | facts
    verdict = cuda_build(visit)
    assert verdict.state == state
    assert text in verdict.message
