import itertools
import json
import pkgutil
import re
import threading

import pytest
import torch
from safetensors.torch import load_file

from tests.trainer import tiny
from trainer.optimizer import Schedule
from trainer.training import pipeline
from trainer.utils.signals import Stopped

PROGRESS = r"step=(\d+)/60 loss=(\d+\.\d{4}) acc=[01]\.\d{3} lr=\d\.\de-\d\d tok/s=\d+"


def test_a_run_learns_reports_each_step_and_exports(job, capsys):
    assert job.run(steps=60, lr=1e-2, batches_per_step=2, drafter_devices="cpu,cpu") == 0
    out, err = capsys.readouterr()
    losses = job.column("loss")
    assert [re.fullmatch(PROGRESS, line).groups() for line in out.splitlines()] == [
        (str(step), f"{value:.4f}") for step, value in enumerate(losses, 1)
    ]
    assert not re.search("step=|Error|Exception", err)
    assert losses[-1] < losses[0] / 2
    assert job.column("acc")[-1] > 0.25

    served = load_file(job.output / "drafter/model.safetensors")
    trained = load_file(job.output / "checkpoints/step-00000060/model.safetensors")
    assert len(served) == 11 * 2 + 3
    assert all(torch.equal(served[name], weight.bfloat16()) for name, weight in trained.items())
    assert json.loads((job.output / "drafter/config.json").read_text()) == {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 260,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 256,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "layer_types": ["full_attention"] * 2,
        "num_target_layers": 6,
        "block_size": 4,
        "dflash_config": {"mask_token_id": 3, "target_layer_ids": [1, 3], "block_size": 4},
        "rope_theta": 500.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }


@pytest.mark.parametrize(("targets", "drafters"), [(1, 2), (2, 3), (4, 1), (3, 5)])
def test_the_count_of_threads_changes_nothing(job, tmp_path, targets, drafters):
    assert job.run() == 0
    devices = {"target_devices": ["cpu"] * targets, "drafter_devices": ["cpu"] * drafters}
    assert job.run(output=tmp_path / "b", **{k: ",".join(v) for k, v in devices.items()}) == 0
    for name in ("loss", "grad_norm", "tokens"):
        assert job.column(name, tmp_path / "b") == pytest.approx(job.column(name), rel=1e-4)


def test_sums_are_divided_once(job, tmp_path):
    """Three batches in a step, of unequal weight, equal one batch that holds them all."""
    texts = [{"text": "ab" * n} for n in (9, 12, 16)]
    common = {"data": tiny.write_rows(tmp_path / "t.jsonl", texts), "steps": 1, "anchors": 80}
    assert job.run(**common, batch_tokens=32, batches_per_step=3, drafter_devices="cpu,cpu") == 0
    assert job.run(**common, batch_tokens=74, batches_per_step=1, output=tmp_path / "b") == 0
    for name in ("loss", "grad_norm", "tokens"):
        assert job.column(name, tmp_path / "b") == pytest.approx(job.column(name), rel=1e-4)


def test_the_gradient_is_a_mean(job, tmp_path):
    """So the same batch three times over changes nothing."""
    data = tiny.write_rows(tmp_path / "t.jsonl", [{"text": "0123456789"}])
    assert job.run(data=data, batch_tokens=10, batches_per_step=3) == 0
    assert job.run(data=data, batch_tokens=10, batches_per_step=1, output=tmp_path / "b") == 0
    for name in ("loss", "grad_norm"):
        assert job.column(name, tmp_path / "b") == pytest.approx(job.column(name), rel=1e-4)


def test_the_seed_alone_decides_a_run(job, tmp_path):
    for name, seed, global_seed in (("a", 0, 1), ("b", 0, 2), ("c", 1, 1)):
        torch.manual_seed(global_seed)
        assert job.run(output=tmp_path / name, seed=seed, steps=2, drafter_devices="cpu,cpu") == 0
    a, b, c = (job.column("loss", tmp_path / name) for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("thread", "function"),
    [
        ("drafter-1", "trainer.training.pipeline.accumulate"),
        ("target-1", "trainer.data.packing.Batch.to"),
        ("data", "trainer.data.packing.pack"),
    ],
)
def test_a_failing_thread_ends_the_run(job, monkeypatch, capsys, thread, function):
    original, calls = pkgutil.resolve_name(function), []

    def failing(*args):
        calls.append(threading.current_thread().name)
        if threading.current_thread().name == thread and calls.count(thread) == 3:
            raise MemoryError("no room")
        return original(*args)

    monkeypatch.setattr(function, failing)
    before = set(threading.enumerate())
    assert job.run(steps=10_000, target_devices="cpu,cpu", drafter_devices="cpu,cpu") == 1
    err = capsys.readouterr().err
    assert f"Exception in thread {thread}:\nTraceback (most recent call last):" in err
    assert f"MemoryError: no room\nerror: thread {thread} failed" in err
    assert err.count("Exception in thread") == 1
    assert set(threading.enumerate()) <= before
    assert not (job.output / "drafter").exists()


def test_targets_run_only_a_few_batches_ahead(job, monkeypatch):
    tapped, ahead = [], []
    tap, step = pipeline.Taps.__call__, pipeline.Pipeline.step

    def slow_step(self):
        # Long enough to tap dozens of batches, were there room for them.
        threading.Event().wait(0.5)
        ahead.append(len(tapped))
        step(self)
        raise Stopped(15)

    monkeypatch.setattr(pipeline.Taps, "__call__", lambda *args: tapped.append(1) or tap(*args))
    monkeypatch.setattr(pipeline.Pipeline, "step", slow_step)
    assert job.run(steps=1000) == 143
    # The warm-up's two, a full queue, and the batch in the target's hands.
    assert ahead[0] <= 2 + 2 + 1


def test_divergence_stops_the_run_before_it_reaches_a_checkpoint(job, capsys):
    assert job.run(lr=1e30, steps=50, checkpoint_every=1, max_skipped_steps=3) == 1
    assert "training diverged: 3 steps in a row" in capsys.readouterr().err
    assert job.column("skipped_steps")[-4:] == [0, 1, 2, 3]
    assert max(job.output.glob("checkpoints/*")).name == f"step-{job.column('step')[-4]:08d}"
    weights = [load_file(path) for path in job.output.glob("checkpoints/*/model.safetensors")]
    assert {bool(w.isfinite().all()) for saved in weights for w in saved.values()} == {True}


def test_a_step_that_is_not_finite_is_skipped_and_counted(job, monkeypatch, capsys):
    step, numbers = pipeline.Pipeline.step, itertools.count(1)

    def spoilt(self):
        sums = step(self)
        if next(numbers) in (2, 4, 5):
            self._replicas[0].norm.weight.grad[0] = torch.inf
        return sums

    monkeypatch.setattr(pipeline.Pipeline, "step", spoilt)
    assert job.run(steps=7, max_skipped_steps=3) == job.run(steps=8) == 0
    out, err = capsys.readouterr()
    assert re.findall(r"step=(\d)", out) == ["1", "3", "6", "7", "8"]
    assert "skipped step 5: its loss or gradient is not finite (3 so far)" in err
    assert job.column("skipped_steps") == [0, 1, 1, 2, 3, 3, 3, 3]
    assert [norm is None for norm in job.column("grad_norm")[:3]] == [False, True, False]
    state = load_file(job.output / "checkpoints/step-00000008/optimizer.safetensors")
    assert state["norm.weight.step"] == 5
    assert state["norm.weight.exp_avg"].isfinite().all()


def test_steps_default_to_six_passes(job, tmp_path):
    del job.settings["steps"]
    assert job.run(data=tiny.write_rows(tmp_path / "t.jsonl", [{"text": "x" * 64}] * 4)) == 0
    assert sum(job.column("tokens")) == 6 * 4 * 64


def test_the_rate_rises_then_follows_a_cosine():
    rates = [Schedule(9, 2.0, 0.2).rate(step) for step in range(1, 10)]
    assert rates[:2] == [1.0, 2.0]
    assert rates[5] == pytest.approx(1.0)
    assert rates[1:] == sorted(rates[1:], reverse=True)
    assert 0 < rates[-1] < 0.1
