import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainer.training import trackers


def test_tensorboard_has_each_step_once_after_a_resume(job):
    job.settings |= {"trackers": "tensorboard", "held_out_rows": 2, "checkpoint_every": 4}
    assert job.run() == 0
    (job.output / "checkpoints/step-00000006/checkpoint.json").unlink()
    # Event files are read in the order of their names, which count whole seconds.
    (first,) = (job.output / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))
    assert job.run() == 0
    events = EventAccumulator(str(job.output / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(job.column("loss"))
    assert [event.step for event in events.Scalars("held_out_slot_acc/03")] == [6]


def test_wandb_gets_the_metrics_under_one_run_id(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    for steps in (2, 3):
        assert job.run(trackers="wandb", steps=steps) == 0
    files = list(job.output.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(job.output / 'wandb-id').read_text()}.wandb"}
    assert any(json.dumps(job.column("loss")[-1]).encode() in path.read_bytes() for path in files)


def test_a_tracker_that_fails_does_not_end_the_run(job, monkeypatch, capsys):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(trackers._TensorBoard, "write", full)
    assert job.run(trackers="tensorboard") == 0
    assert capsys.readouterr().err.count("continuing without tensorboard") == 1
