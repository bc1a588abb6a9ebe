"""Token caches, prepared responses and checkpoints, as a release wrote them.

Never regenerate them: users hold files like these, which took hours to make.
"""

import json
import shutil

import pytest

from tests.trainer import tiny
from tests.trainer.checkpoint.test_resume import FORMAT_1
from trainer.data.tokenization import Tokenizer
from trainer.target.loading import Target

INPUTS = {"target": FORMAT_1 / "target", "data": FORMAT_1 / "rows.jsonl", "max_new_tokens": 8}


def test_a_stored_token_cache_is_trained_on(tmp_path, monkeypatch):
    # The hash at the time. A new release of tokenizers may change it, and rightly misses the cache.
    monkeypatch.setattr(Target, "tokenization", "9416854bc5541a80")
    monkeypatch.setattr(Tokenizer, "documents", lambda *_: pytest.fail("it tokenized again"))
    job = tiny.Job(INPUTS["target"], INPUTS["data"], tmp_path / "out")
    shutil.copytree(FORMAT_1 / "run", job.output)
    shutil.copytree(FORMAT_1 / "tokens", job.output / "tokens")
    assert job.run(**INPUTS, steps=4, drafter_layers=1) == 0
    losses = json.loads((FORMAT_1 / "losses.json").read_text())
    assert job.column("loss") == pytest.approx(losses, rel=1e-4)


def test_stored_responses_are_continued_and_trained_on(tmp_path, capsys):
    stored = (FORMAT_1 / "prepared.jsonl").read_text().splitlines(keepends=True)
    (path := tmp_path / "prepared.jsonl").write_text("".join(stored[:4]))
    assert tiny.command("prepare", **INPUTS, output=path) == 0
    assert "the target answers 2 rows" in capsys.readouterr().err
    assert tiny.read_jsonl(path) == [json.loads(line) for line in stored]
    job = tiny.Job(INPUTS["target"], FORMAT_1 / "prepared.jsonl", tmp_path / "out")
    assert job.run(steps=1, drafter_layers=1) == 0
    assert "data: 6 rows, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("format-2", {"batch_tokens": 90, "batches_per_step": 1}, 1e-4),
        # A warm start with DFlash2, a window and Muon. The stored losses are from a Muon that
        # multiplied in bfloat16, and this run is in float32.
        ("format-3", {"init_from": "first", "optimizer": "muon"}, 1e-3),
        ("format-3-rope", {"init_from": "first"}, 1e-4),
    ],
)
def test_a_stored_run_goes_on_with_the_same_losses(tmp_path, name, settings, tolerance):
    stored = FORMAT_1.with_name(name)
    job = tiny.Job(INPUTS["target"], FORMAT_1 / "prepared.jsonl", tmp_path / "out")
    shutil.copytree(stored / "run", job.output)
    assert job.run(steps=4, drafter_layers=1, **settings) == 0
    losses = json.loads((stored / "losses.json").read_text())
    assert job.column("loss") == pytest.approx(losses, rel=tolerance)
