import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.trainer import tiny
from tests.trainer.helpers import plain_loss
from trainer.checkpoint.hf_format import served_config
from trainer.data import packing
from trainer.data.packing import Shape
from trainer.loss import Weighting
from trainer.training import trackers
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.validation import measure


def test_the_measures_cover_every_position_whatever_the_batches(llama):
    target, drafter = tiny.target_and_drafter(llama)
    reference = plain_loss.PlainDrafter(served_config(drafter.config))
    reference.load_state_dict(drafter.state_dict())
    with torch.no_grad():
        total, weights, _, _ = plain_loss.plain_sums(reference, target.model, tiny.documents())
    for shape in (Shape(40, 40, 8), Shape(20, 3, 8)):
        plan = Plan([tiny.CPU], [tiny.CPU], torch.float32, shape, 1, Weighting("dpace"))
        measures = measure(Pipeline(target.model, drafter, plan), [tiny.documents()], shape)
        assert measures.held_out_loss == pytest.approx(float(total / weights), rel=1e-5)


def test_held_out_rows_are_measured_and_never_trained_on(job, tmp_path, monkeypatch, capsys):
    packed, pack = set(), packing.pack

    def noted(documents, *rest):
        packed.update(tiny.tokenizer().decode(d.ids) for d in documents)
        return pack(documents, *rest)

    monkeypatch.setattr(packing, "pack", noted)
    texts = [f"{n:03}" for n in range(100)]
    data = tiny.write_rows(tmp_path / "t.jsonl", [{"text": text} for text in texts])
    assert job.run(data=data, steps=5, held_out_every=2) == 0
    assert set(texts) - packed == {"025", "075"}
    measured = [r for r in tiny.read_jsonl(job.output / "metrics.jsonl") if "held_out_loss" in r]
    assert [record["step"] for record in measured] == [2, 4, 5]
    # Three tokens never reach slot 3.
    assert [x is None for x in measured[0]["held_out_slot_acc"]] == [False, False, True]
    assert f"held-out: loss {measured[-1]['held_out_loss']:.4f}, " in capsys.readouterr().err


def test_measuring_does_not_change_the_run(job, tmp_path):
    assert job.run(held_out_data=job.settings["data"], held_out_every=1) == 0
    assert job.run(output=tmp_path / "unmeasured") == 0
    assert job.weights() == job.weights(tmp_path / "unmeasured")


def test_holding_out_every_row_is_refused(job, capsys):
    assert job.run(held_out_rows=9) == 2
    assert "holding out 9 of 9 rows leaves none" in capsys.readouterr().err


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
    assert capsys.readouterr().err.count("going on without tensorboard") == 1
