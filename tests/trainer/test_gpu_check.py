"""scripts/gpu-check: its checks on the CPU at a tiny size, and its runner."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check import job, reference, runner, threads, training, tuned
from benchmarks.gpu_check.__main__ import CHECKS
from benchmarks.gpu_check.check import Check, CheckFailed, Setup, Size, Skipped
from benchmarks.gpu_check.ranks import two_ranks_follow_one_process
from benchmarks.gpu_check.report import Report
from tests.trainer import tiny
from trainer import attention
from trainer.config.settings import Settings
from trainer.training import pipeline
from trainer.tuned import cross_entropy, drafter, target
from trainer.tuned.parts import GRAPHS, Part, Tuning

BATCH = Settings(batch_tokens=48, anchors=6, block_size=4, drafter_layers=1, batches_per_step=3)
TINY = Size("a tiny target", 32, 4, 2, 1, 16, 64, BATCH)


@pytest.fixture
def setup(tmp_path):
    return Setup(("cpu",), tmp_path, TINY, TINY, steps=2)


def tune(monkeypatch, *parts):
    """A CPU never chooses the tuned path itself."""
    tuning = Tuning(frozenset(parts), spread_weights=True, backend="aot_eager")
    monkeypatch.setattr(Tuning, "of", lambda *_, **__: tuning)


def test_the_gpu_checks_pass_on_traced_flex(setup, compiles, monkeypatch):
    tune(monkeypatch, *set(Part) - GRAPHS)
    setup, notes, skipped = replace(setup, devices=("cpu", "cpu")), {}, set()
    for check in CHECKS:
        if check.name not in ("nvidia-smi", "job", "ranks", "families", "speed-graph"):
            try:
                notes[check.name] = "\n".join(pkgutil.resolve_name(check.function)(setup))
            except Skipped:
                skipped.add(check.name)
    assert skipped - {"specforge"} == {"graph"}
    assert notes["parts"].count("from the reference") == len(set(Part) - GRAPHS)
    assert re.search(r"TFLOP/s.*peak memory.*times as fast", notes["speed-off"], re.DOTALL)


def test_a_wrong_gradient_fails_the_parts_and_the_steps(setup, monkeypatch):
    right = cross_entropy._cross_entropy

    def wrong(logits, labels):
        losses, guesses, slopes = right(logits, labels)
        return losses, guesses, 1.2 * slopes

    tune(monkeypatch, Part.CROSS_ENTROPY)
    monkeypatch.setattr(cross_entropy, "_cross_entropy", wrong)
    with pytest.raises(CheckFailed, match="in place of the fused cross-entropy"):
        list(tuned.parts_match_the_reference(setup))
    with pytest.raises(CheckFailed, match=r"tuned beside .* the first gradient of \S+ off by 2"):
        list(tuned.steps_follow_the_reference(setup))


@pytest.mark.parametrize("broken", ["the selector", "the window"])
def test_a_fault_that_plain_dflash_lacks_fails_the_check_of_dflash2(setup, monkeypatch, broken):
    tune(monkeypatch, Part.CAST_WEIGHTS)
    if broken == "the selector":
        add = drafter._add_product
        monkeypatch.setattr(drafter, "_add_product", lambda to, *x: len(to) == 256 or add(to, *x))
    else:
        unlimited = lambda at: attention.sdpa(replace(at, limits=attention.NO_LIMITS))  # noqa: E731
        monkeypatch.setattr("trainer.loss.attention", unlimited)
    assert "from the reference" in "".join(tuned.parts_match_the_reference(setup))
    with pytest.raises(CheckFailed, match="training would use the reference in place of"):
        list(tuned.dflash2_and_a_window_match_the_reference(setup))


def test_lost_sinks_fail_the_check_of_families_for_gpt_oss_alone(setup, monkeypatch):
    tune(monkeypatch, Part.TARGET_ATTENTION)
    monkeypatch.setattr(target, "_with_sinks", lambda output, *_: output)
    with pytest.raises(CheckFailed, match=r"reference code for gpt_oss$"):
        list(tuned.other_families_match_the_reference(setup))


def test_stale_weights_fail_the_threads(setup, monkeypatch):
    share = pipeline.Pipeline._share_weights

    def copy_and_forget(self):
        share(self)
        for replica in self._replicas[1:]:
            for weight in replica.drafter.parameters():
                weight.data = weight.data.clone()
        self._share_weights = lambda: None

    monkeypatch.setattr(pipeline.Pipeline, "_share_weights", copy_and_forget)
    with pytest.raises(CheckFailed, match="3 drafters beside 1, the last gradient"):
        list(threads.threads_follow_one(replace(setup, steps=8)))


def test_a_late_compile_and_a_wrong_flex_fail_their_checks(setup, compiles, monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "warm_up", lambda *_: None)
    with pytest.raises(CheckFailed, match="after the warm-up"):
        list(threads.threads_follow_one(replace(setup, steps=1)))
    flex = attention.flex
    monkeypatch.setattr(attention, "flex", lambda layout: lambda q, k, v: flex(layout)(2 * q, k, v))
    with pytest.raises(CheckFailed, match="the output: off by"):
        list(reference.flex_equals_sdpa(setup))


def test_a_resume_that_loses_adams_state_fails_its_check(setup, monkeypatch):
    start = training.Optimizer.__init__
    monkeypatch.setattr(
        training.Optimizer, "__init__", lambda self, drafter, *_: start(self, drafter)
    )
    with pytest.raises(CheckFailed, match="exported other weights"):
        list(job.a_resumed_run_gives_the_same_bits(setup))


def test_the_gpu_check_of_two_ranks_passes_on_gloo(setup):
    assert next(notes := two_ranks_follow_one_process(setup)).startswith("on gloo, ")
    assert "sharded" in "".join(notes)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(tiny.ROOT / "tests/rig/stand_ins/nvidia-smi", folder)
    gpu = {"index": 0, "name": "H100", "uuid": "GPU-abc", "memory.used": 9, "memory.total": 81559}
    (folder / "gpus.json").write_text(json.dumps({"gpus": [gpu]}))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_nvidia_smi_must_list_torchs_gpu(setup, nvidia_smi, monkeypatch):
    gpu = SimpleNamespace(name="H100", uuid="abc")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert "memory_total_mib 81559" in "".join(job.nvidia_smi_agrees_with_torch(setup))
    gpu.uuid = "def"
    with pytest.raises(CheckFailed, match="no working GPU with torch's UUID, def"):
        list(job.nvidia_smi_agrees_with_torch(setup))


def test_the_job_trains_through_dflashctl(setup, nvidia_smi, tmp_path_factory):
    # A short path, since a socket's is limited.
    notes = "\n".join(job.dflashctl_runs_a_job(replace(setup, folder=tmp_path_factory.mktemp("j"))))
    assert re.search(r"deploy: .*H100.*watch: gpu-check: succeeded", notes, re.DOTALL)


def run_samples(setup, monkeypatch, *names, timed=(), hang_takes=60):
    """Time stands still, but for a jump when a check hangs. The limit is 100 s."""
    hanging = setup.folder / "hanging"
    monkeypatch.setattr(runner, "monotonic", lambda: hang_takes * hanging.exists())
    checks = [Check(n, f"tests.trainer.helpers.sample_checks:{n}", n in timed) for n in names]
    report = Report(setup.folder / "report.txt", ["a machine"], names)
    runner.run_checks(checks, setup, report, 100, at_once=1)
    return report.passed, re.sub(r" \(\d+ s\)", "", (setup.folder / "report.txt").read_text())


def test_no_ending_of_a_check_ends_the_rest(setup, monkeypatch):
    names = "reads_the_report", "fails", "raises", "skips", "crashes", "hangs", "passes"
    passed, text = run_samples(setup, monkeypatch, *names, timed=["reads_the_report"])
    summary, *logs = text.split("\n\n--- the end of the output of ")
    assert not passed
    assert [" ".join(line.split()) for line in summary.splitlines() if line] == [
        "a machine",
        *("ok reads_the_report", "had no result: reads_the_report, passes"),
        *("FAILED fails", "so far so good", "off by 1"),
        *("FAILED raises", "ZeroDivisionError: division by zero"),
        *("skipped skips", "it needs two GPUs"),
        *("FAILED crashes", "about to crash", f"it died of signal 9, {runner.signal.strsignal(9)}"),
        *("FAILED hangs", "about to hang", "it was stopped before it finished"),
        *("ok passes", "warning: a part fell back", "all is well"),
        "2 ok, 4 FAILED, 1 skipped",
        "to run those again, with more time: "
        "scripts/gpu-check --minutes 20 fails raises crashes hangs",
    ]
    assert "yield str(1 / 0)" in logs[1]
    assert re.search(r'sample_checks.py", line \d+ in hangs', logs[3])
    command = Path(f"/proc/{(setup.folder / 'hanging').read_text()}/cmdline")
    while subprocess.run(["grep", "-qs", "sleep", command]).returncode == 0:
        time.sleep(0.05)


def test_a_skip_passes(setup, monkeypatch):
    assert run_samples(setup, monkeypatch, "skips", "passes")[0]


def test_nothing_starts_after_the_time_limit(setup, monkeypatch):
    _, text = run_samples(setup, monkeypatch, "hangs", "passes", hang_takes=101)
    assert "\nnot run  passes\n" in text


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [([], 3, "sees no CUDA device"), (["sped"], 2, "there is no check sped; choose from parts, ")],
)
def test_gpu_check_says_why_it_cannot_start(arguments, code, words, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHON", sys.executable)
    command = [tiny.ROOT / "scripts/gpu-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr) == (code, True)
