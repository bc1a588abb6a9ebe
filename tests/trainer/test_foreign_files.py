"""The trainer removes or replaces only what it can show that it wrote."""

import os
import shutil

import pytest

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks

MINE = b'{"step": 900, "note": "written by the user"}\n'


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(MINE)


def survives(job, content=MINE):
    return content in job.files().values()


def steps(job):
    return sorted(int(path.name[5:]) for path in job.output.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/step-00000000/model.safetensors",
        "checkpoints/step-00000001/notes.txt",
        "checkpoints/step-00000001/.tmp-notes.txt",
        "checkpoints/step-00000001/export/model.safetensors",
        "checkpoints/.partial/notes.txt",
        "drafter/README.md",
        "drafter/config.json",
        "drafter/model.safetensors",
        "metrics.jsonl",
        ".lock",
    ],
)
def test_a_file_of_the_users_outlives_further_training(job, capsys, name):
    assert job.run(steps=1) == 0
    put(job.output / name)
    capsys.readouterr()
    assert job.run(steps=4, checkpoint_every=1, keep_checkpoints=2) == 0
    assert survives(job)
    assert name == ".lock" or "kept " in capsys.readouterr().err
    assert [step for step in steps(job) if step > 1] == [3, 4]
    assert job.column("step")[-3:] == [2, 3, 4]


def test_a_run_keeps_no_copies_of_its_own_files(job, capsys):
    assert job.run(steps=1) == 0
    (job.output / "checkpoints/.partial").mkdir()
    for left_by_a_kill in ("model.safetensors", ".tmpX4fQz1"):
        put(job.output / "checkpoints/.partial" / left_by_a_kill)
    with (job.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    assert job.run(steps=4, checkpoint_every=1, keep_checkpoints=2) == 0
    assert sorted(os.listdir(job.output / "checkpoints")) == ["step-00000003", "step-00000004"]
    assert (list(job.output.rglob("*.kept-*")), "kept " in capsys.readouterr().err) == ([], False)


@pytest.mark.parametrize("name", ["metrics.jsonl", "drafter/README.md"])
def test_a_new_run_keeps_what_another_program_left_in_its_folder(job, name):
    put(job.output / name)
    assert job.run(steps=1) == 0
    assert (survives(job), job.column("step")) == (True, [1])


def test_an_edited_model_card_is_kept(job):
    assert job.run(steps=1) == 0
    card = job.output / "drafter/README.md"
    card.write_text(edited := card.read_text().replace("# A DFlash drafter", "# Ours"))
    assert job.run(steps=2) == 0
    assert survives(job, edited.encode())
    assert "trained for 2 steps" in card.read_text()


@pytest.mark.parametrize("other", [{"seed": 1}, {"drafter_layers": 1}])
def test_another_runs_checkpoint_and_drafter_are_kept(job, tmp_path, other):
    assert job.run(steps=1, **other, output=tmp_path / "other") == job.run(steps=2) == 0
    for folder in ("checkpoints/step-00000001", "drafter"):
        shutil.copytree(tmp_path / "other" / folder, job.output / folder, dirs_exist_ok=True)
    assert job.run(steps=5, checkpoint_every=1, keep_checkpoints=2) == 0
    assert steps(job) == [1, 4, 5]
    assert survives(job, (tmp_path / "other/drafter/model.safetensors").read_bytes())


def test_a_checkpoint_that_was_moved_behind_a_link_is_kept(job, tmp_path):
    assert job.run(steps=1) == 0
    link = job.output / "checkpoints/step-00000001"
    link.symlink_to(link.rename(tmp_path / "archive"))
    assert job.run(steps=4, checkpoint_every=1, keep_checkpoints=2) == 0
    assert (steps(job), len(os.listdir(link))) == ([1, 3, 4], 3)


@pytest.mark.parametrize("suffix", ["", ".partial"])
def test_a_damaged_token_cache_is_not_removed_with_a_file_of_the_users(job, suffix):
    assert job.run(steps=1) == 0
    (index,) = job.output.glob("tokens/*/index.json")
    index.unlink()
    put(index.parent.with_suffix(suffix) / "notes.txt")
    assert job.run(steps=2) == 0
    assert (survives(job), index.exists()) == (True, True)


def test_copying_the_metrics_to_a_new_node_keeps_its_own_file(job, tmp_path):
    assert job.run(steps=1) == 0
    put(tmp_path / "b/metrics.jsonl")
    forked_ranks.train(job, [{}, {"output": tmp_path / "b"}], steps=2)
    assert (tmp_path / "b/metrics.jsonl.kept-1").read_bytes() == MINE
    assert [row["step"] for row in tiny.read_jsonl(tmp_path / "b/metrics.jsonl")] == [1, 2]
