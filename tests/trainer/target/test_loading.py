import json
import shutil
import sys

import pytest
import torch

from tests.trainer import tiny
from trainer.target.loading import Target


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask_token_id": 2}, "mask token 2 is the pad, BOS, EOS or unknown token"),
        ({"mask_token_id": 260}, "mask token 260 is outside the target's 260 tokens"),
        ({"target_layer_ids": "1,5"}, "choose --target-layer-ids from 0 to 4"),
        ({"drafter_devices": "cpu,cuda:63"}, "there is no cuda:63"),
        ({"target": "/no/such/folder"}, "cannot load the config of /no/such/folder"),
    ],
)
def test_settings_that_do_not_fit_are_refused(job, capsys, changes, message):
    assert job.run(**changes) == 2
    assert message in capsys.readouterr().err


def test_missing_kernels_are_named_where_they_would_be_used(llama, tmp_path, monkeypatch, capsys):
    hybrid = Target(str(tiny.make_target(tmp_path, "qwen3_next")), torch.float32)
    dense, gpu = Target(str(llama), torch.float32), torch.device("cuda:0")
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.setitem(sys.modules, "causal_conv1d", None)
    hybrid.warn_of_slow_paths([tiny.CPU])
    dense.warn_of_slow_paths([gpu])
    assert capsys.readouterr().err == ""
    hybrid.warn_of_slow_paths([tiny.CPU, gpu])
    assert "--no-build-isolation flash-linear-attention causal-conv1d" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized with awq"),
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
