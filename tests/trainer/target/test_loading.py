import collections
import json
import shutil
import sys
import threading
import time

import pytest
import torch
import transformers

from tests.trainer import tiny
from trainer.config.settings import Settings
from trainer.target.drafter_config import default_layer_ids, drafter_config
from trainer.target.hidden_states import Taps
from trainer.target.loading import Target


@pytest.mark.parametrize(
    ("target_depth", "drafter_depth", "ids"),
    [(36, 5, (1, 9, 17, 25, 33)), (30, 1, (15,)), (6, 5, (1, 2, 3)), (2, 5, (0,)), (2, 1, (0,))],
)
def test_default_taps(target_depth, drafter_depth, ids):
    assert default_layer_ids(target_depth, drafter_depth) == ids


@pytest.mark.parametrize(("rows", "mask"), [(260, 3), (264, 260)])
def test_the_mask_is_a_spare_row_or_else_a_reserved_token(tmp_path, rows, mask):
    target = Target(str(tiny.make_target(tmp_path, vocab_size=rows)), torch.float32)
    assert drafter_config(target, Settings()).mask_token_id == mask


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


@pytest.mark.parametrize("family", ["mamba", "gpt2"])
def test_other_families_are_refused(job, tmp_path, capsys, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "t")
    assert job.run(target=tmp_path / "t") == 2
    assert f"is a {family} model" in capsys.readouterr().err


def test_missing_kernels_are_named_where_they_would_be_used(llama, tmp_path, monkeypatch, capsys):
    hybrid = Target(str(tiny.make_target(tmp_path, "qwen3_next")), torch.float32)
    dense, card = Target(str(llama), torch.float32), torch.device("cuda:0")
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.setitem(sys.modules, "causal_conv1d", None)
    hybrid.warn_of_slow_paths([tiny.CPU])
    dense.warn_of_slow_paths([card])
    assert capsys.readouterr().err == ""
    hybrid.warn_of_slow_paths([tiny.CPU, card])
    assert "--no-build-isolation flash-linear-attention causal-conv1d" in capsys.readouterr().err


def test_layers_past_the_last_tap_and_the_head_never_run(llama):
    model, ran = Target(str(llama), torch.float32).model, []
    for name, part in [*enumerate(model.model.layers), ("head", model.lm_head)]:
        part.register_forward_hook(lambda *_, name=name: ran.append(name))
    assert Taps(model, [1, 3], tiny.CPU)(tiny.batch_of(tiny.documents())).shape == (40, 64)
    assert ran == [0, 1, 2, 3]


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


def test_threads_take_turns_in_recurrent_layers(job, tmp_path, monkeypatch):
    """In answering and in training, since Triton's autotuner breaks if two threads are in it."""
    layer = transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet
    forward, inside, crowds = layer.forward, set(), collections.defaultdict(set)

    def watched(*args, **kwargs):
        inside.add(name := threading.current_thread().name)
        time.sleep(0.002)
        crowds[name].add(len(inside))
        inside.remove(name)
        return forward(*args, **kwargs)

    monkeypatch.setattr(layer, "forward", watched)
    monkeypatch.setattr("trainer.target.recurrent._has_triton_kernels", lambda: True)
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in tiny.PROMPTS])
    hybrid = {"target": tiny.make_target(tmp_path / "t", "qwen3_next"), "target_devices": "cpu,cpu"}
    assert job.run(**hybrid, data=data, steps=2, max_new_tokens=6, prepare_batch_size=1) == 0
    assert crowds == {"MainThread": {1}, "target-0": {1}, "target-1": {1}}
