import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.trainer import tiny
from trainer.checkpoint import storage
from trainer.checkpoint.hf_format import load_config
from trainer.target import capacity


@pytest.fixture
def warm(trained, tmp_path):
    """A job that starts from a copy of a trained drafter, and sets nothing of its shape."""
    made = trained("llama")
    data = made.job.output / "responses.jsonl"
    job = tiny.Job(made.target, data, tmp_path / "out")
    del job.settings["block_size"], job.settings["drafter_layers"]
    job.first = shutil.copytree(made.drafter, tmp_path / "first")
    job.settings |= {"init_from": job.first, "held_out_data": data, "steps": 4, "anchors": 48}
    return job


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_takes_the_drafters_weights_and_shape(warm, trained):
    assert warm.run(lr=1e-9) == 0
    assert load_config(warm.output) == load_config(warm.first)
    first, last = (
        load_file(x / "model.safetensors") for x in (warm.first, warm.output / "drafter")
    )
    torch.testing.assert_close(last, first)
    began = storage.latest(warm.output).record.baseline["held_out_loss"]
    ended = storage.latest(trained("llama").job.output).record.held_out["held_out_loss"]
    assert began == pytest.approx(ended, rel=0.01)


def test_a_run_says_whether_it_ended_better_than_it_began(warm, tmp_path, capsys):
    assert warm.run(lr=3e-3, steps=30) == 0
    said = capsys.readouterr().err
    assert "\nthe held-out acceptance length went from" in said
    assert "worse" not in said
    assert warm.run(lr=0.5, output=tmp_path / "ruined") == 0
    assert "warning: this drafter is worse than the one that it" in capsys.readouterr().err


def test_a_run_resumes_exactly_after_its_first_drafter_has_gone(warm, tmp_path, capsys):
    whole = tmp_path / "whole"
    assert warm.run(output=whole, checkpoint_every=2) == 0
    shutil.copytree(whole, warm.output)
    shutil.rmtree(storage.folder_of(warm.output, 4))
    shutil.rmtree(warm.first)
    capsys.readouterr()
    assert warm.run() == 0
    assert warm.weights() == warm.weights(whole)
    assert "acceptance length went from" in capsys.readouterr().err


def test_other_held_out_data_is_not_compared(warm, tmp_path, capsys):
    assert warm.run() == 0
    capsys.readouterr()
    assert warm.run(steps=5, held_out_data=tiny.write_rows(tmp_path / "o.jsonl", tiny.PAIRS)) == 0
    said = capsys.readouterr().err
    assert "its held-out data has changed" in said
    assert "went from" not in said


def test_a_run_from_random_weights_does_not_resume_as_a_warm_start(warm, capsys):
    first = warm.settings.pop("init_from")
    assert warm.run(block_size=4, drafter_layers=2) == 0
    before = warm.files()
    assert warm.run(init_from=first, steps=8) == 2
    assert f"init_from: was the default, now {first}" in capsys.readouterr().err
    assert warm.files() == before


def test_a_plain_drafter_becomes_dflash2_with_a_window_and_longer_blocks(warm, tmp_path):
    assert warm.run(steps=1, output=tmp_path / "plain") == 0
    assert warm.run(steps=1, output=tmp_path / "two", method="dflash2") == 0
    plain, two = (storage.latest(tmp_path / name).record.baseline for name in ("plain", "two"))
    assert two["acceptance_length"] == plain["acceptance_length"] > 1.3
    assert warm.run(method="dflash2", sliding_window=16, block_size=6) == 0
    config = load_config(warm.output)
    assert (config.method, config.sliding_window, config.block_size) == ("dflash2", 16, 6)


def test_a_new_window_is_compared_with_the_new_block_size(warm, capsys):
    assert warm.run(steps=1, sliding_window=5, block_size=6) == 2
    assert "set --sliding-window to 6 or more" in capsys.readouterr().err
    assert warm.run(steps=1, sliding_window=3, block_size=3) == 0
    assert load_config(warm.output).sliding_window == 3


def test_a_window_that_is_set_is_given_to_every_layer_and_must_hold_a_block(warm, capsys):
    kinds = ["sliding_attention", "full_attention"]
    edit(warm.first, layer_types=kinds, sliding_window=9, use_sliding_window=True)
    assert warm.run(steps=1, sliding_window=9) == 0
    assert load_config(warm.output).sliding_layers == (0, 1)
    assert warm.run(block_size=12) == 2
    assert "set --sliding-window to 12 or more" in capsys.readouterr().err


def test_a_run_says_when_its_baseline_is_not_the_first_drafters(warm, tmp_path, capsys):
    for name, flags in {"same": {"method": "dflash2"}, "short": {"block_size": 2}}.items():
        assert warm.run(steps=1, output=tmp_path / name, **flags) == 0
        assert ("compare the two with eval" in capsys.readouterr().err) == (name == "short")
    same, short = (storage.latest(tmp_path / name).record.baseline for name in ("same", "short"))
    assert short["acceptance_length"] < same["acceptance_length"]


def test_a_drafter_that_leaves_causality_to_the_server_is_exported_with_it(warm, capsys):
    kinds = ["sliding_attention", "full_attention"]
    edit(warm.first, is_causal=None, layer_types=kinds, sliding_window=9, use_sliding_window=True)
    assert warm.run() == 0
    assert "exported with is_causal false" in capsys.readouterr().err
    config = json.loads((warm.output / "drafter/config.json").read_text())
    assert (config["is_causal"], config["layer_types"]) == (False, kinds)


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ({"drafter_layers": 5}, {}, "drafter_layers is 5, but the drafter in"),
        ({"target_layer_ids": "1,2"}, {}, "leave --target-layer-ids out"),
        ({}, {"num_target_layers": 36}, "its target has depth 36, not 6"),
        ({}, {"hidden_size": 64}, "its target has width 64, not 32"),
        ({}, {"dflash_config": {"target_layer_ids": [1, 5], "mask_token_id": 3}}, "outside 0 to 4"),
        ({}, {"intermediate_size": 8}, "tensor layers.0.mlp.down_proj.weight is missing"),
        ({}, {"sample_from_anchor": True}, "its sample_from_anchor is True"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_the_target_loads(
    warm, capsys, flags, changes, message
):
    edit(warm.first, **changes)
    capsys.readouterr()
    assert warm.run(**flags) == 2
    said = capsys.readouterr().err
    assert message in said
    assert "loading" not in said


def test_the_smoke_test_takes_the_drafters_shape(warm, capsys):
    (warm.first / "model.safetensors").unlink()
    assert tiny.command("train", "--smoke", **warm.settings) == 0
    assert "blocks of 4" in capsys.readouterr().err


@pytest.mark.parametrize("smoke", [[], ["--smoke"]], ids=["run", "smoke"])
def test_the_advice_for_a_row_with_the_mask_token_works_in_a_warm_start(
    warm, tmp_path, capsys, smoke
):
    rows = [*tiny.PAIRS, {"text": "a<|reserved|>b"}]
    warm.settings |= {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "steps": 1}
    assert tiny.command("train", *smoke, **warm.settings) == 2
    assert capsys.readouterr().err.endswith("\n  correct the row, or pass --bad-rows skip\n")
    assert tiny.command("train", *smoke, **warm.settings, bad_rows="skip") == 0


@pytest.mark.parametrize("verb", ["train", "bench"])
def test_a_warm_start_is_not_advised_to_tap_other_layers(warm, monkeypatch, capsys, verb):
    monkeypatch.setattr(capacity, "memory_of", lambda _: 1)
    flags = warm.settings if verb == "train" else {"target": warm.settings["target"]}
    assert tiny.command(verb, **flags | {"init_from": warm.first}) == 2
    assert capsys.readouterr().err.endswith("  give the machine or its container more memory\n")
