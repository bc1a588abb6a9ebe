"""Drafters in the layouts that other trainers publish, written out here from one of our exports."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.trainer import tiny
from trainer.checkpoint.hf_format import load_drafter, served_config
from trainer.utils.errors import InputError

SHAPE = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "vocab_size", "rms_norm_eps", "max_position_embeddings"),
)
MIXED = ["sliding_attention", "full_attention"]
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 5}


def shape(config):
    return {name: getattr(config, name) for name in SHAPE} | {"model_type": "qwen3"}


def taps_and_mask(config):
    return {"target_layer_ids": config.target_layer_ids, "mask_token_id": config.mask_token_id}


def older_z_lab(config, **method):
    return shape(config) | {
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "attention_bias": False,
        "block_size": 8,
        "dflash_config": taps_and_mask(config) | method,
        "layer_types": ["full_attention"] * 2,
        "num_target_layers": 6,
        "rope_scaling": None,
        "rope_theta": 500,
        "sliding_window": None,
        "use_sliding_window": False,
    }


def newer_z_lab(config):
    stored = older_z_lab(config, block_size=8)
    del stored["block_size"], stored["rope_theta"]
    return stored | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}


def scaled(config, **rope):
    return older_z_lab(config) | {"rope_scaling": rope}


def speculators(config, method="dflash", **layer):
    return {
        "architectures": ["DFlashSpeculator"],
        "speculators_model_type": method,
        "speculators_version": "0.9.0",
        "speculators_config": {"algorithm": method, "verifier": {"name_or_path": "example/tiny"}},
        "aux_hidden_state_layer_ids": [2, 4],
        "block_size": 8,
        "draft_vocab_size": config.vocab_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": False,
        "target_hidden_size": None,
        "transformer_layer_config": shape(config)
        | {"rope_parameters": {"rope_theta": 500}}
        | layer,
    }


@pytest.fixture(scope="module")
def ours(llama):
    return tiny.target_and_drafter(llama)[1]


def publish(folder, stored, weights):
    (folder / "config.json").write_text(json.dumps(stored))
    save_file(weights, folder / "model.safetensors")
    return folder


def windows(layers, causal):
    return {"sliding_window": 12, "sliding_layers": layers, "is_causal": causal}


LAYOUTS = {
    "older z-lab": (older_z_lab, {}),
    "newer z-lab": (newer_z_lab, {}),
    "newer z-lab with mixed layers": (
        lambda c: (
            newer_z_lab(c)
            | {"layer_types": MIXED, "sliding_window": 12, "use_sliding_window": True}
        ),
        windows((0,), None),
    ),
    "Model-Optimizer, causal": (lambda c: older_z_lab(c, causal=True), {"is_causal": True}),
    "Model-Optimizer with a window": (
        lambda c: older_z_lab(c, use_swa=True, swa_window_size=12, causal=False),
        windows((0, 1), False),
    ),
    "older z-lab with YaRN": (
        lambda c: scaled(c, type="yarn", factor=4.0, beta_fast=32.0),
        {"rope_scaling": tiny.SCALED_ROPE["yarn"] | {"original_max_position_embeddings": 256}},
    ),
    "speculators for Llama 3.1": (
        lambda c: speculators(c, rope_parameters=tiny.SCALED_ROPE["llama3"] | {"rope_theta": 500}),
        {"num_target_layers": 0, "rope_scaling": tiny.SCALED_ROPE["llama3"]},
    ),
    "speculators": (speculators, {"num_target_layers": 0}),
    "speculators with a causal window": (
        lambda c: speculators(c, layer_types=MIXED[:1] * 2, sliding_window=12),
        {"num_target_layers": 0, **windows((0, 1), True)},
    ),
    "speculators with a window that is not causal": (
        lambda c: (
            speculators(c, layer_types=MIXED, sliding_window=12)
            | {"sliding_window_non_causal": True}
        ),
        {"num_target_layers": 0, **windows((0,), False)},
    ),
}


@pytest.mark.parametrize(("layout", "changes"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_published_layout_gives_the_same_drafter(ours, tmp_path, layout, changes):
    loaded = load_drafter(publish(tmp_path, layout(ours.config), ours.state_dict()))
    assert ours.config.target_layer_ids == (1, 3)
    assert loaded.config == replace(ours.config, **changes)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict())


def test_speculators_dflash2_loads_without_its_copies_of_the_targets_matrices(llama, tmp_path):
    ours = tiny.target_and_drafter(llama, method="dflash2")[1]
    copies = {f"{name}.weight": torch.zeros(260, 32) for name in ("embed_tokens", "lm_head")}
    publish(tmp_path, speculators(ours.config, "dflash2") | DFLASH2, ours.state_dict() | copies)
    assert load_drafter(tmp_path).config == replace(ours.config, num_target_layers=0)


def test_weights_may_come_in_shards(ours, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(served_config(ours.config)))
    items = list(ours.state_dict().items())
    for n in (0, 1):
        save_file(dict(items[n::2]), tmp_path / f"model-0000{n + 1}-of-00002.safetensors")
    torch.testing.assert_close(load_drafter(tmp_path).state_dict(), ours.state_dict())


@pytest.mark.parametrize("place", ["top", "dflash_config", "speculators"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("draft_vocab_size", 100),
        ("sample_from_anchor", True),
        ("attention_bias", True),
        ("attention_sink_bias", True),
        ("attention_value_scale", 0.7),
        ("is_neox_style", False),
        ("final_logit_softcapping", 30.0),
        ("block_size", 1),
        ("mask_token_id", "3"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(ours, tmp_path, place, key, value):
    stored = {
        "top": served_config(ours.config) | taps_and_mask(ours.config) | {"dflash_config": {}},
        "dflash_config": older_z_lab(ours.config, **{key: value}),
        "speculators": speculators(ours.config),
    }[place]
    stored |= {} if place == "dflash_config" else {key: value}
    with pytest.raises(InputError, match=f"its {key} is"):
        load_drafter(publish(tmp_path, stored, ours.state_dict()))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda c: older_z_lab(c, shift_label=True, emb_dim=0), "it sets shift_label, which"),
        (lambda c: speculators(c) | {"micro_block_size": 3}, "it sets micro_block_size"),
        (lambda c: speculators(c, "eagle3"), "its speculators_model_type is eagle3"),
        (lambda c: speculators(c) | {"target_hidden_size": 64}, "its target_hidden_size is 64"),
        (lambda c: scaled(c, type="dynamic", factor=2.0), "its rope_type is dynamic"),
        (lambda c: scaled(c, type="yarn"), "config.json lacks 'factor'"),
        (lambda c: scaled(c, type="linear", factor=0), "its RoPE factor is 0, not"),
        (lambda c: scaled(c, type="yarn", factor=2, beta_fast="x"), "its RoPE beta_fast is 'x'"),
        (lambda c: scaled(c, type="yarn", factor=2, mscale=0.7), "it sets mscale, which"),
        (lambda c: scaled(c, type="llama3", factor=2.0), "lacks 'low_freq_factor'"),
        (lambda c: [shape(c)], "config.json is not a JSON object"),
    ],
)
def test_another_method_is_refused(ours, tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        load_drafter(publish(tmp_path, layout(ours.config), ours.state_dict()))


def test_a_mask_embedding_of_its_own_is_refused(ours, tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(InputError, match=r"it has a mask_embedding\.pt"):
        load_drafter(publish(tmp_path, older_z_lab(ours.config), ours.state_dict()))


def test_a_hub_name_is_read_through_the_hubs_cache(ours, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, revision = tmp_path / "models--example--tiny-dflash", "a" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    publish(repository / "snapshots" / revision, older_z_lab(ours.config), ours.state_dict())
    assert load_drafter("example/tiny-dflash").config == ours.config
    with pytest.raises(InputError, match="example/other is no folder, and the Hub does not give"):
        load_drafter("example/other")
