import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors import SafetensorError

from tests.trainer import tiny
from trainer.checkpoint import storage
from trainer.utils.files import digest, exclusive

FORMAT_1 = tiny.ROOT / "tests/trainer/format-1"


def kept(job):
    return sorted(os.listdir(job.output / "checkpoints"))


def test_a_crashed_run_resumes_to_the_same_weights(job, tmp_path, capsys):
    assert job.run(checkpoint_every=2, keep_checkpoints=2, drafter_devices="cpu,cpu") == 0
    assert kept(job) == ["step-00000004", "step-00000006"]
    weights = "checkpoints/step-00000006/model.safetensors"
    unbroken = job.column("loss"), (job.output / weights).read_bytes()

    # As a kill during the last save leaves it.
    (job.output / "checkpoints/step-00000006").rename(job.output / "checkpoints/.partial")
    shutil.rmtree(job.output / "drafter")
    with (job.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    capsys.readouterr()

    assert job.run(keep_checkpoints=2, drafter_devices="cpu,cpu") == 0
    assert capsys.readouterr().out.startswith("step=5/6 ")
    assert (job.column("loss"), (job.output / weights).read_bytes()) == unbroken
    assert kept(job) == ["step-00000004", "step-00000006"]


def test_a_finished_run_says_so_and_changes_nothing(job, capsys):
    assert job.run() == 0
    before = job.files()
    capsys.readouterr()
    assert job.run() == 0
    out, err = capsys.readouterr()
    assert (out, "already finished, at step 6" in err) == ("", True)
    shutil.rmtree(job.output / "drafter")
    assert job.run() == 0
    assert job.files().keys() == before.keys()
    assert job.column("step") == [1, 2, 3, 4, 5, 6]


def test_a_run_may_move_grow_and_change_its_batches(job, llama, tmp_path, capsys):
    assert job.run(steps=2) == 0
    first = (job.output / "drafter/model.safetensors").read_bytes()
    moved = tmp_path / "moved.jsonl"
    moved.write_bytes(job.settings["data"].read_text().replace("\n", "\r\n").encode("utf-16"))
    target = shutil.copytree(llama, tmp_path / "copy")
    changes = {"batch_tokens": 100, "anchors": 5, "dtype": "bfloat16", "drafter_devices": "cpu,cpu"}
    assert job.run(steps=4, data=moved, target=target, **changes) == 0
    assert job.column("step") == [1, 2, 3, 4]
    assert (
        "resuming after step 2\n  steps: was 2, now 4\n  batch_tokens: was 128, now 100\n"
        in capsys.readouterr().err
    )
    assert (job.output / "drafter/model.safetensors").read_bytes() != first


def test_another_run_is_refused_with_the_difference(job, llama, tmp_path, capsys):
    assert job.run(steps=1) == 0
    before = job.files()
    other = tiny.make_target(tmp_path / "other", seed=1)
    edited = tiny.write_rows(tmp_path / "e.jsonl", [*tiny.PAIRS[1:], {"text": "new"}])
    reworded = shutil.copytree(llama, tmp_path / "reworded")
    (reworded / "chat_template.jinja").write_text("Well. " + tiny.CHATML)
    for changes, difference in [
        ({"target": reworded}, "target: its tokenizer or its chat template has changed"),
        ({"thinking": "off"}, "thinking: was the default, now False"),
        ({"held_out_rows": 2}, "held_out_rows: was 0, now 2"),
        ({"target": other}, f"target: was {llama} (weights "),
        ({"data": edited}, f", now {edited} (9 rows, content "),
        ({"max_rows": 3}, "(3 rows, content "),
        ({"block_size": 8}, "block_size: was 4, now 8"),
        ({"drafter_layers": 3}, "drafter_layers: was 2, now 3"),
        ({"target_layer_ids": "0,2"}, "target_layer_ids: was [1, 3], now [0, 2]"),
        ({"seed": 1}, "seed: was 0, now 1"),
    ]:
        assert job.run(**changes) == 2
        assert difference in capsys.readouterr().err
    assert job.files() == before


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_bit(path):
    """The file still parses."""
    content = bytearray(path.read_bytes())
    content[content.index(b'"cursor": ') + 10 if path.suffix == ".json" else -9] ^= 2
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, Path.unlink])
@pytest.mark.parametrize("name", ["checkpoint.json", "model.safetensors", "optimizer.safetensors"])
def test_a_damaged_checkpoint_falls_back_with_a_notice_and_is_kept(job, capsys, name, damage):
    assert job.run(steps=3, checkpoint_every=2) == 0
    unbroken, newest = job.weights(), job.output / "checkpoints/step-00000003"
    damage(newest / name)
    capsys.readouterr()
    assert job.run(steps=3) == 0
    out, err = capsys.readouterr()
    assert f"checkpoint {newest} is damaged" in err
    assert f"falling back to {newest.with_name('step-00000002')}" in err
    assert out.startswith("step=3/3 ")
    assert job.weights() == unbroken
    assert kept(job) == ["damaged-1-step-00000003", "step-00000002", "step-00000003"]


def test_a_last_step_that_is_trained_again_is_exported_again(job):
    assert job.run(checkpoint_every=3) == 0
    first = (job.output / "drafter/model.safetensors").read_bytes()
    shutil.rmtree(job.output / "checkpoints/step-00000006")
    assert job.run(lr=0.1) == 0
    assert (job.output / "drafter/model.safetensors").read_bytes() != first


def test_a_failure_while_measuring_keeps_the_checkpoint_that_was_due(job, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr("trainer.training.loop.measure", out_of_memory)
    with pytest.raises(MemoryError):
        job.run(held_out_rows=1, held_out_every=2, checkpoint_every=2)
    assert (kept(job), job.column("step")) == (["step-00000002"], [1, 2])


def test_a_run_with_no_intact_checkpoint_does_not_start_over(job, capsys):
    assert job.run(steps=1) == 0
    cut_short(job.output / "checkpoints/step-00000001/model.safetensors")
    before = job.files()
    assert job.run() == 2
    assert "has no intact checkpoint" in capsys.readouterr().err
    assert job.files() == before


def test_a_newer_format_is_refused_and_unknown_keys_are_not(job, capsys):
    assert job.run(steps=1) == 0
    path = job.output / "checkpoints/step-00000001/checkpoint.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"format": 4}))
    assert job.run(steps=2) == 2
    assert "has format 4, and this trainer reads up to 3" in capsys.readouterr().err
    del stored["digest"]
    stored["added_later"] = 1
    path.write_text(json.dumps(stored | {"digest": digest(stored)}))
    assert job.run(steps=2) == 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, monkeypatch, capsys):
    assert job.run(steps=2) == 0
    save_file = storage.save_file

    def fill_up(tensors, path):
        save_file(tensors, path)
        if path.name == "optimizer.safetensors":
            raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_file", fill_up)
        assert job.run() == 1
    assert "No space left on device" in capsys.readouterr().err
    assert kept(job) == ["step-00000002"]
    assert job.run() == 0


def test_a_drafter_without_a_checkpoint_is_not_replaced(job, capsys):
    assert job.run(steps=1) == 0
    shutil.rmtree(job.output / "checkpoints")
    before = job.files()
    assert job.run() == 2
    assert "holds a drafter" in capsys.readouterr().err
    assert job.files() == before


def test_two_trainers_cannot_share_a_folder(job, capsys):
    with exclusive(job.output / ".lock", job.output):
        assert job.run() == 2
    assert "another trainer is writing" in capsys.readouterr().err


def test_a_stored_format_1_run_resumes(tmp_path, capsys):
    """The folder was written by release 0.1.0. Never regenerate it: users hold runs like it."""
    job = tiny.Job(FORMAT_1 / "target", FORMAT_1 / "rows.jsonl", tmp_path / "out")
    shutil.copytree(FORMAT_1 / "run", job.output)
    assert job.run(steps=4, drafter_layers=1, max_new_tokens=8) == 0
    out, err = capsys.readouterr()
    assert out.startswith("step=3/4 ")
    assert "the target answers" not in err
    assert job.column("loss") == pytest.approx(
        json.loads((FORMAT_1 / "losses.json").read_text()), rel=1e-4
    )


def stored_records(job):
    return [json.loads((f / "checkpoint.json").read_text()) for f in storage.folders(job.output)]


def test_a_run_keeps_the_packing_that_it_began_with_through_every_resume(tmp_path):
    """The expected values are those of release 0.2.0, which must be able to read these too."""
    job = tiny.Job(FORMAT_1 / "target", FORMAT_1 / "rows.jsonl", tmp_path / "out")
    shutil.copytree(FORMAT_1 / "run", job.output)
    job.settings |= {"drafter_layers": 1, "max_new_tokens": 8, "keep_checkpoints": 9}
    job.settings |= {"batch_tokens": 100}
    for steps in (3, 4, 5):
        assert job.run(steps=steps) == 0
    del job.settings["steps"]
    assert job.run(epochs=9) == 0
    assert job.column("tokens")[2:] == [271, 260, 247, 262, 256, 258, 256]
    assert {record["format"] for record in stored_records(job)} == {1}


def test_a_new_run_has_fuller_batches_and_a_format_that_older_readers_refuse(job, tmp_path):
    rows = [{"text": "x" * n} for n in (100, 28, 90, 38, 80, 48, 70, 58) * 3]
    job.settings["data"] = tiny.write_rows(tmp_path / "t.jsonl", rows)
    del job.settings["steps"]
    assert job.run(epochs=1) == job.run(epochs=2) == 0
    assert job.column("tokens") == [3 * 128] * 8
    assert {(r["format"], r["packing_window"]) for r in stored_records(job)} == {(2, 512)}
