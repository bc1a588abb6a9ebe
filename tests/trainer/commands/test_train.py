import json
import re

import torch
from safetensors.torch import load_file

from tests.trainer import tiny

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
        "input_embedding_scale": 1,
        "is_causal": False,
        "sliding_window": None,
        "use_sliding_window": False,
    }


def test_the_seed_alone_decides_a_run(job, tmp_path):
    for name, seed, global_seed in (("a", 0, 1), ("b", 0, 2), ("c", 1, 1)):
        torch.manual_seed(global_seed)
        assert job.run(output=tmp_path / name, seed=seed, steps=2, drafter_devices="cpu,cpu") == 0
    a, b, c = (job.column("loss", tmp_path / name) for name in "abc")
    assert a == b != c


def test_steps_default_to_six_passes(job, tmp_path):
    del job.settings["steps"]
    assert job.run(data=tiny.write_rows(tmp_path / "t.jsonl", [{"text": "x" * 64}] * 4)) == 0
    assert sum(job.column("tokens")) == 6 * 4 * 64
