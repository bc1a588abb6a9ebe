"""The drafter's rotary position embedding (RoPE).

Shapes: T positions, head size d.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]


def rotation(
    positions: Tensor, head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None
) -> Rotation:
    """Positions [T] -> cosines and sines, each [T, d/2]. `scaling` has transformers' keys."""
    if not scaling:
        exponents = torch.arange(0, head_dim, 2, device=positions.device).float() / head_dim
        angles = positions[:, None].float() * (1.0 / theta**exponents)
        return angles.cos(), angles.sin()
    parameters = json.dumps({**scaling, "rope_theta": theta})
    frequencies, magnitude = _scaled(parameters, head_dim, positions.device)
    angles = positions[:, None].float() * frequencies
    return magnitude * angles.cos(), magnitude * angles.sin()


@functools.cache
def _scaled(parameters: str, head_dim: int, device: torch.device) -> tuple[Tensor, float]:
    """Kept for each device, since a CUDA graph cannot hold a copy from the host."""
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = Qwen3Config(head_dim=head_dim)
    config.rope_parameters = values = json.loads(parameters)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[values["rope_type"]](config)
    return frequencies.to(device), magnitude


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split RoPE on x [1, heads, T, d]."""
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
