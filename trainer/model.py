"""The DFlash drafter. Attribute names are the keys of the served checkpoint.

Shapes: S context tokens, Q block slots, hidden size H, K tapped target layers, head size d.
The taps are the outputs of those K layers, concatenated for each token.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from trainer.attention import Attend

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class DrafterConfig:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    rope_theta: float
    max_position_embeddings: int
    num_target_layers: int
    target_layer_ids: tuple[int, ...]
    block_size: int
    mask_token_id: int


class RMSNorm(nn.Module):
    output_dtype = torch.float32

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        normed = rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)
        return normed.to(self.output_dtype)


def rotation(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    """Positions [T] -> RoPE's cosines and sines, each [T, d/2]."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device).float() / head_dim
    angles = positions[:, None].float() * (1.0 / theta**exponents)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split RoPE on x [1, heads, T, d]."""
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, d = config.hidden_size, config.head_dim
        self.head_dim = d
        self.q_proj = nn.Linear(width, config.num_attention_heads * d, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * d, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * d, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * d, width, bias=False)
        self.q_norm = RMSNorm(d, config.rms_norm_eps)
        self.k_norm = RMSNorm(d, config.rms_norm_eps)

    def forward(self, slots: Tensor, context: Tensor, rope: Rotation, attend: Attend) -> Tensor:
        """Slots [Q, H], context [S, H] and the rotation of all S + Q keys -> [Q, H]."""
        cos, sin = rope
        both = torch.cat([context, slots])
        query = self.q_norm(self._heads(self.q_proj(slots)))
        key = self.k_norm(self._heads(self.k_proj(both)))
        value = self._heads(self.v_proj(both))
        query = rotate(query, cos[len(context) :], sin[len(context) :])
        key = rotate(key, cos, sin)
        # The rotation leaves fp32, while under autocast the values are in bf16.
        mixed = attend(query.to(value.dtype), key.to(value.dtype), value)
        output: Tensor = self.o_proj(mixed[0].transpose(0, 1).flatten(1))
        return output

    def _heads(self, x: Tensor) -> Tensor:
        """[T, heads * d] -> [1, heads, T, d]."""
        return x.view(1, len(x), -1, self.head_dim).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, context: Tensor, rope: Rotation, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, rope, attend)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Drafter(nn.Module):
    """The draft model. It has no embedding or output head, since it uses the target's."""

    def __init__(
        self, config: DrafterConfig, source: torch.Generator | Mapping[str, Tensor]
    ) -> None:
        """`source` is a random generator, or saved weights. Wrong weights raise ValueError."""
        super().__init__()
        self.config = config
        width = config.hidden_size
        # On `meta`, nn.Linear's own initialisation costs no time and no global random draws.
        with torch.device("meta"):
            self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
            self.hidden_norm = RMSNorm(width, config.rms_norm_eps)
            self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
            self.norm = RMSNorm(width, config.rms_norm_eps)
        self.to_empty(device="cpu")
        if isinstance(source, torch.Generator):
            self._initialize(source)
        else:
            self._load_weights(source)

    def _initialize(self, generator: torch.Generator) -> None:
        for weight in self.parameters():
            if weight.ndim == 1:
                nn.init.ones_(weight)
            else:
                nn.init.normal_(weight, std=0.02, generator=generator)

    def _load_weights(self, weights: Mapping[str, Tensor]) -> None:
        wanted = {name: weight.shape for name, weight in self.named_parameters()}
        found = {name: weight.shape for name, weight in weights.items()}
        if odd := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            raise ValueError(f"tensor {odd[0]} is missing, unexpected or of another shape")
        self.load_state_dict(weights)

    def forward(self, taps: Tensor, slots: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Taps [S, K*H], embedded slots [Q, H] and positions [S + Q] -> head inputs [Q, H]."""
        context = self.hidden_norm(self.fc(taps))
        rope = rotation(positions, self.config.head_dim, self.config.rope_theta)
        x = slots.float()
        for layer in self.layers:
            x = layer(x, context, rope, attend)
        output: Tensor = self.norm(x)
        return output
