"""A run of release 0.2.0 keeps that release's reading of its rows, and a new run does not.

Release 0.2.0 wrote format-2-logs/. Never regenerate it.
"""

import json
import shutil

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.checkpoint.test_resume import FORMAT_1
from trainer.config.settings import Settings
from trainer.data.dataset import read_data
from trainer.target.loading import Target
from trainer.training.splits import Corpus

STORED = FORMAT_1.with_name("format-2-logs")
SETTINGS = {"steps": 4, "drafter_layers": 1, "max_new_tokens": 8, "bad_rows": "skip"}


def test_an_old_run_on_rows_that_it_misread_goes_on_as_it_began(tmp_path, capsys):
    job = tiny.Job(FORMAT_1 / "target", STORED / "rows.jsonl", tmp_path / "out")
    shutil.copytree(STORED / "run", job.output)
    losses = json.loads((STORED / "losses.json").read_text())
    assert job.run(**SETTINGS, checkpoint_every=1) == 0
    assert job.column("loss") == pytest.approx(losses, rel=1e-4)
    assert "this run keeps the older reading" in capsys.readouterr().err

    # Also from a checkpoint that this release added to it.
    weights = job.weights()
    shutil.rmtree(job.output / "checkpoints" / "step-00000004")
    assert job.run(**SETTINGS) == 0
    assert job.weights() == weights
    assert "data: 5 rows, 231 tokens, 89 supervised" in capsys.readouterr().err


def test_a_new_run_reads_the_same_rows_anew_and_resumes_so(tmp_path, capsys):
    job = tiny.Job(FORMAT_1 / "target", STORED / "rows.jsonl", tmp_path / "out")
    for steps in (1, 2):
        assert job.run(**SETTINGS | {"steps": steps}) == 0
        err = capsys.readouterr().err
        assert "data: dropped 2 bad rows" in err  # This template shows no calls and no reasoning.
        assert "data: 4 rows" in err
        assert "older reading" not in err
    assert not (job.output / "responses.jsonl").exists()


def test_a_file_that_an_old_prepare_began_is_continued(tmp_path):
    stored = (STORED / "prepared.jsonl").read_text().splitlines(keepends=True)
    (path := tmp_path / "prepared.jsonl").write_text("".join(stored[:3]))
    inputs = {"target": FORMAT_1 / "target", "data": STORED / "rows.jsonl", "bad_rows": "skip"}
    assert tiny.command("prepare", **inputs, output=path, max_new_tokens=8) == 0
    assert path.read_text() == "".join(stored)


@pytest.mark.parametrize(("weight", "caches", "supervised"), [(1, 1, 6), (0, 2, 3)])
def test_an_old_cache_serves_a_new_run_only_if_its_tokens_are_right(
    llama, tmp_path, weight, caches, supervised
):
    turns = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]
    turns[1]["weight"] = weight
    data = read_data(tiny.write_rows(tmp_path / "d.jsonl", [{"messages": turns}]))

    def tally(rows):
        corpus = Corpus(Target(str(llama), torch.float32), Settings(output=tmp_path), 99, 3)
        return corpus.split(rows, 0, None)[0].tally

    assert tally(data.as_legacy).supervised == 6
    assert tally(data).supervised == supervised
    assert len(list(tmp_path.glob("tokens/*/ids"))) == caches
