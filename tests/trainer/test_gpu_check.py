"""The checks of scripts/gpu-check, on the CPU."""

import subprocess
import sys

import pytest

from benchmarks import gpu_check
from tests.trainer import tiny
from trainer import attention
from trainer.data.packing import Shape
from trainer.training import pipeline


def test_the_gpu_checks_pass_on_traced_flex(compiles, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "_QWEN3_0_6B", (32, 4, 2, 1, 16, 64))
    monkeypatch.setattr(gpu_check, "_SMALL", (32, 4, 2, 1, 16, 64))
    for name in ("_SMALL_BATCH", "_PAPER_BATCH"):
        monkeypatch.setattr(gpu_check, name, Shape(48, 6, 4))
    code = gpu_check.run_checks(tiny.CPU)
    out, err = capsys.readouterr()
    assert code == 0, out + err
    assert [line[:2] for line in out.splitlines()] == ["ok"] * 7


def test_the_gpu_checks_can_fail(compiles, monkeypatch):
    monkeypatch.setattr(gpu_check, "_STEPS", 1)
    monkeypatch.setattr(pipeline.Pipeline, "warm_up", lambda *_: None)
    with pytest.raises(gpu_check.CheckFailed, match="after the warm-up"):
        gpu_check.nothing_recompiles(tiny.CPU)
    flex = attention.flex
    monkeypatch.setattr(attention, "flex", lambda layout: lambda q, k, v: flex(layout)(2 * q, k, v))
    with pytest.raises(gpu_check.CheckFailed, match="the output: off by"):
        gpu_check.flex_equals_sdpa(tiny.CPU)


def test_gpu_check_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHON", sys.executable)
    done = subprocess.run([tiny.ROOT / "scripts/gpu-check"], capture_output=True, text=True)
    assert (done.returncode, "sees no CUDA device" in done.stderr) == (3, True)


def test_the_gpu_check_of_two_ranks_passes_on_gloo():
    assert gpu_check.two_ranks_follow_one_process(tiny.CPU).startswith("on gloo, ")
