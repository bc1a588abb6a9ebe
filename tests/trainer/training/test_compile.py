"""Whole runs on compiled flex: what compiles when, and what a late compile does to them."""

import subprocess
import sys

import pytest
import torch

from tests.trainer import tiny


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
    assert finished.get("late-tuned") == finished["quiet-tuned"], done.stderr
    assert done.stderr.count("using 5 tuned parts") == 3
    # Each fix, taken out.
    assert not {"late-unpatched", "late-unpatched-tuned"} & set(finished)
    # Python writes an exception's name and message apart, and several threads die at once.
    assert "NameError" in done.stderr
    assert "module is not installed as a submodule" in done.stderr
    rewound, drawn_on = finished["late-global-draws"], finished["quiet-global-draws"]
    assert rewound[:7] == drawn_on[:7]
    assert rewound != drawn_on
