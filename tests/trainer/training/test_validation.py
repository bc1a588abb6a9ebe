import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers import plain_loss
from trainer.checkpoint.hf_format import served_config
from trainer.data import packing
from trainer.data.packing import Shape
from trainer.loss import Weighting
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.validation import acceptance_lengths, measure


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


def test_walking_the_anchors_worked_by_hand():
    # Two responses: tokens 3 to 9, and 12 to 14.
    accepted = {3: 1, 4: 3, 5: 0, 6: 1, 7: 0, 8: 1, 12: 0, 13: 1}
    assert list(acceptance_lengths(accepted)) == [[2, 1, 2, 1], [1, 1]]
