import pkgutil
import threading

import pytest

from tests.trainer import tiny
from trainer.training import pipeline
from trainer.utils.signals import Stopped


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


@pytest.mark.parametrize(
    ("thread", "function"),
    [
        ("drafter-1", "trainer.training.replica.backpropagate"),
        ("target-1", "trainer.target.hidden_states.Taps.__call__"),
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
