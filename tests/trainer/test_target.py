import json
import shutil

import pytest
import torch
import transformers

from tests.trainer import tiny
from trainer.architecture import default_layer_ids, drafter_config
from trainer.settings import Settings
from trainer.target import Target


@pytest.mark.parametrize(
    ("target_depth", "drafter_depth", "ids"),
    [(36, 5, (1, 9, 17, 25, 33)), (30, 1, (15,)), (6, 5, (1, 2, 3)), (2, 5, (0,)), (2, 1, (0,))],
)
def test_default_taps(target_depth, drafter_depth, ids):
    assert default_layer_ids(target_depth, drafter_depth) == ids


@pytest.mark.parametrize(("rows", "mask"), [(260, 3), (264, 260)])
def test_the_mask_is_a_spare_row_or_else_a_reserved_token(tmp_path, rows, mask):
    target = Target(str(tiny.make_target(tmp_path, vocab_size=rows)), torch.float32)
    assert drafter_config(target, Settings("", tmp_path, tmp_path)).mask_token_id == mask


def test_the_mask_never_falls_back_to_pad_eos_or_a_template_token(job, tmp_path, capsys):
    assert job.run(target=tiny.make_target(tmp_path / "t", special=tiny.SPECIAL[:3])) == 2
    assert "no spare or reserved token" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask_token_id": 2}, "mask token 2 is the pad, BOS, EOS or unknown token"),
        ({"mask_token_id": 260}, "mask token 260 is past the target's 260 rows"),
        ({"target_layer_ids": "1,5"}, "choose --target-layer-ids from 0 to 4"),
        ({"drafter_devices": "cpu,cuda:63"}, "there is no cuda:63"),
        ({"target": "/no/such/folder"}, "cannot load the config of /no/such/folder"),
    ],
)
def test_settings_that_do_not_fit_are_refused(job, capsys, changes, message):
    assert job.run(**changes) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "message"), [("qwen3_next", "is a hybrid model"), ("gpt2", "is a gpt2 model")]
)
def test_other_families_are_refused(job, tmp_path, capsys, family, message):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "t")
    assert job.run(target=tmp_path / "t") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "uses dynamic RoPE"),
        ({"tie_word_embeddings": False}, "such as lm_head.weight, which would stay random"),
        ({"vocab_size": 200}, "has 260 tokens, but its embedding has 200 rows"),
    ],
)
def test_a_target_that_would_train_wrongly_is_refused(
    job, llama, tmp_path, capsys, changes, message
):
    config = shutil.copytree(llama, tmp_path / "t") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert job.run(target=config.parent) == 2
    assert message in capsys.readouterr().err
