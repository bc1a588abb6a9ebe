"""Targets without their weights, for checks that need a model's shape and none of its files."""

import copy
from inspect import signature
from typing import Any

import torch
import transformers

from trainer.target.family import freeze, plain_attention

VOCABULARY = 512
"""The number of tokens of a shrunken target."""
WINDOW = 8
"""The length of its attention windows."""

_SMALL_SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], WINDOW),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp"], 128),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "decoder_sparse_step"], 1),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 64),
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def build(config: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    """Build a model as transformers initializes it. On `meta` it takes no memory."""
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            copy.deepcopy(config), dtype=dtype, attn_implementation=plain_attention(config)
        )


def random_model(config: Any, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
    """Build a frozen model from a transformers config, as `Target.model` would load it.

    The weights are drawn on `device`, and are the same in every call. RoPE's frequencies stay fp32.
    """
    return freeze(build(config, dtype, device))


def shrunk(config: Any) -> Any:
    """A small config of the same family, with a layer of each kind before its last layer.

    It keeps the head size, on which RoPE's parameters and a GPU's attention kernels depend.
    """
    stored, heads = config.to_dict(), config.num_attention_heads
    changes = {
        name: min(size, stored[name])
        for name, size in _SMALL_SIZES.items()
        if isinstance(stored.get(name), int)
    }
    changes |= {name: None for name in stored if name.endswith("_token_id")}
    changes |= {"vocab_size": VOCABULARY, "num_attention_heads": 2}
    has_head_size = stored.get("head_dim") and "head_dim" in signature(type(config)).parameters
    changes["hidden_size"] = 64 if has_head_size else 2 * (config.hidden_size // heads)
    if stored.get("num_key_value_heads"):
        changes["num_key_value_heads"] = 1 + (stored["num_key_value_heads"] == heads)
    if stored.get("mlp_only_layers") or stored.get("decoder_sparse_step", 1) > 1:
        changes["mlp_only_layers"] = [0]
    return type(config).from_dict(stored | _few_layers(stored | changes, config) | changes)


def _few_layers(stored: dict[str, Any], config: Any) -> dict[str, Any]:
    """Shorten each list that has an entry for every layer, such as `layer_types`."""
    depth = config.num_hidden_layers
    lists = {name: x for name, x in stored.items() if isinstance(x, list) and len(x) == depth}
    kinds = [[entries[index] for entries in lists.values()] for index in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    chosen = [*(firsts * 2)[: max(2, len(firsts))], depth - 1]
    shortened: dict[str, Any] = {
        name: [entries[index] for index in chosen] for name, entries in lists.items()
    }
    if overrides := stored.get("per_layer_config"):
        by_layer = {int(index): sizes for index, sizes in overrides.items()}
        shortened["per_layer_config"] = {
            n: by_layer[i] for n, i in enumerate(chosen) if i in by_layer
        }
    return shortened | {"num_hidden_layers": len(chosen)}
