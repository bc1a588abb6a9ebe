"""Targets with random weights, for checks that need a model's shape and none of its files."""

from typing import Any

import torch
import transformers


def random_model(config: Any, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
    """Build a frozen model from a transformers config, as `Target.model` would load it.

    The weights are drawn on `device`, and are the same in every call. RoPE's frequencies stay fp32.
    """
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        model: Any = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=dtype, attn_implementation="sdpa"
        )
    return model.eval().requires_grad_(False)
