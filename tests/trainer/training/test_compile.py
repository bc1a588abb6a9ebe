"""Whole runs on compiled flex: what compiles when, and what a late compile does to them."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from tests.trainer import tiny
from tests.trainer.helpers import traced_flex
from trainer import attention
from trainer.data.packing import Shape
from trainer.training import pipeline


@pytest.fixture
def compiles(monkeypatch):
    """Asking for this switches the CPU to traced flex."""
    torch.compiler.reset()
    return traced_flex.use_flex(monkeypatch.setattr)


def test_flex_trains_like_sdpa_and_compiles_only_before_the_threads(job, tmp_path, request):
    job.settings |= {"held_out_rows": 2, "held_out_every": 2}
    assert job.run(output=tmp_path / "sdpa") == 0
    compiles = request.getfixturevalue("compiles")
    torch.set_num_threads(2)
    try:
        assert job.run(drafter_devices="cpu,cpu,cpu") == 0
    finally:
        torch.set_num_threads(1)
    # The second forward is the held-out one, which has no gradient.
    assert compiles == [(way, "MainThread") for way in ("forward", "backward", "forward")]
    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(job.column(name, tmp_path / "sdpa"), rel=1e-4)


def test_a_late_compile_harms_neither_the_threads_nor_the_draws(job, tmp_path):
    job.settings |= {"steps": 20, "target_devices": "cpu,cpu", "drafter_devices": "cpu,cpu"}
    command = [
        sys.executable,
        "-m",
        "tests.trainer.helpers.late_compile",
        tmp_path,
        *job.arguments(),
    ]
    done = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)
    finished = {
        path.parent.name: job.column("loss", path.parent) for path in tmp_path.glob("*/drafter")
    }
    assert finished.get("late") == finished["quiet"], done.stderr
    # Each fix, taken out.
    assert "late-unpatched" not in finished
    assert "NameError: module is not installed as a submodule" in done.stderr
    rewound, drawn_on = finished["late-global-draws"], finished["quiet-global-draws"]
    assert rewound[:7] == drawn_on[:7]
    assert rewound != drawn_on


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


def test_gpu_check_without_a_card_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHON", sys.executable)
    done = subprocess.run([tiny.ROOT / "scripts/gpu-check"], capture_output=True, text=True)
    assert (done.returncode, "sees no CUDA device" in done.stderr) == (3, True)
