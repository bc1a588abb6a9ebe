"""The DFlash drafter, and DFlash2's additions. Attribute names are the served checkpoint's keys.

Shapes: S context tokens, Q block slots, hidden size H, K tapped target layers, head size d, and C
candidates for a slot. The taps are the outputs of those K layers, concatenated for each token.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad, rms_norm, silu

from trainer.attention import Attend, Limits
from trainer.rope import Rotation, rotate, rotation

DFLASH2_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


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
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    """The layers that have the window."""
    is_causal: bool | None = False
    """Whether a slot sees no later slot. None means that this holds in the sliding layers alone,
    which some published drafters need, but which not every server can be told."""
    # DFlash2's sizes. In a plain drafter all four are 0.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    """`rope_type` and its parameters. Only a warm start from such a drafter has them."""

    def __post_init__(self) -> None:
        """Raise ValueError for a window or DFlash2 sizes that no drafter can have."""
        if bool(self.sliding_layers) != (self.sliding_window is not None):
            raise ValueError("sliding layers and a sliding_window need each other")
        if self.sliding_window is not None and self.sliding_window < self.block_size:
            raise ValueError(
                f"the sliding window ({self.sliding_window}) is shorter than "
                f"a block ({self.block_size})"
            )
        if not any(getattr(self, name) for name in DFLASH2_SIZES):
            return
        for name in DFLASH2_SIZES:
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"DFlash2's {name} is {size!r}, but must be 1 or more")
        if self.hidden_size % self.conv_group_size:
            raise ValueError(f"conv_group_size {self.conv_group_size} does not divide hidden_size")
        if self.selector_top_k > self.vocab_size:
            raise ValueError(f"selector_top_k {self.selector_top_k} is more than the vocabulary")

    @property
    def method(self) -> str:
        return "dflash2" if self.selector_rank else "dflash"

    @property
    def limits(self) -> list[Limits]:
        """What each layer's attention hides."""
        slides = (index in self.sliding_layers for index in range(self.num_hidden_layers))
        return [
            Limits(
                self.sliding_window if sliding else None,
                sliding if self.is_causal is None else self.is_causal,
            )
            for sliding in slides
        ]

    @property
    def common_window(self) -> int | None:
        """The sliding window, or None if any layer sees the whole document."""
        return self.sliding_window if len(self.sliding_layers) == self.num_hidden_layers else None

    def with_two_layers(self) -> "DrafterConfig":
        """The same drafter two layers deep, for checks. It keeps each kind of layer."""
        sliding = min(len(self.sliding_layers), 1)
        sliding += len(self.sliding_layers) == self.num_hidden_layers
        return replace(self, num_hidden_layers=2, sliding_layers=tuple(range(sliding)))


class RMSNorm(nn.Module):
    output_dtype = torch.float32

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        normed = rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)
        return normed.to(self.output_dtype)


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


class Convolution(nn.Module):
    """DFlash2's two convolutions over a block's slots, one before a sublayer and one after it."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, length = config.hidden_size, config.conv_kernel_size
        self.block_size, self.groups = config.block_size, width // config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, length, width))
        self.kernel_projection = nn.Linear(width, 2 * length * self.groups, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """[Q, H] -> [Q, H]. Each slot adds its own offset to the kernels, per group of channels."""
        size = min(len(x), self.block_size)  # The last block of a response may be shorter.
        offsets = self.kernel_projection(x).view(-1, size, *self.base_kernel.shape[:2], self.groups)
        x = sublayer(self._convolve(x, self.base_kernel[0], offsets[:, :, 0]))
        return self._convolve(x, self.base_kernel[1], offsets[:, :, 1])

    def _convolve(self, x: Tensor, base: Tensor, offsets: Tensor) -> Tensor:
        """x [Q, H], base [length, H] and offsets [blocks, slots, length, groups] -> [Q, H]."""
        blocks, size, length, groups = offsets.shape
        slots, total = x.view(blocks, size, groups, -1), x.new_zeros((), dtype=torch.float32)
        for back in range(length):
            earlier = pad(slots, (0, 0, 0, 0, back, 0))[:, :size] if back else slots
            kernel = base[back].view(groups, -1).float() + offsets[:, :, back, :, None]
            total = total + kernel * earlier
        return total.view(x.shape).to(x.dtype)


class CandidateSelector(nn.Module):
    """DFlash2's choice among a slot's likeliest tokens, given the token in the slot before."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        shape = config.vocab_size, config.selector_rank
        self.predecessor_codebook = nn.Parameter(torch.empty(shape))
        self.successor_codebook = nn.Parameter(torch.empty(shape))
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """The head's input [Q, H], ids [Q, P] and [Q, C] -> what to add to the logits, [Q, P, C].

        Each slot has P tokens that may come before it.
        """
        projected = self.hidden_projection(hidden.to(self.hidden_projection.weight.dtype))
        # The backward pass of `embedding` repeats exactly. That of indexing does not, on a CPU.
        queries = embedding(previous, self.predecessor_codebook).float() * projected[:, None]
        scores: Tensor = queries @ embedding(candidates, self.successor_codebook).float().mT
        return scores


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        self.attention_conv = Convolution(config) if config.conv_kernel_size else _directly
        self.mlp_conv = Convolution(config) if config.conv_kernel_size else _directly

    def forward(self, x: Tensor, context: Tensor, rope: Rotation, attend: Attend) -> Tensor:
        x = x + self.attention_conv(
            self.input_layernorm(x), lambda slots: self.self_attn(slots, context, rope, attend)
        )
        output: Tensor = x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)
        return output


def _directly(x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
    return sublayer(x)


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
            self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        self.to_empty(device="cpu")
        if isinstance(source, torch.Generator):
            self._initialize(source)
        else:
            self._load_weights(source)

    def _initialize(self, generator: torch.Generator) -> None:
        """DFlash2's parts start without effect, around the weights that DFlash gets for a seed."""
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                nn.init.ones_(weight)
            elif name.endswith("base_kernel"):
                nn.init.zeros_(weight).detach()[:, 0] = 1
            elif name.endswith(("kernel_projection.weight", "successor_codebook")):
                nn.init.zeros_(weight)
            else:
                nn.init.normal_(weight, std=0.02, generator=generator)

    def _load_weights(self, weights: Mapping[str, Tensor]) -> None:
        wanted = {name: weight.shape for name, weight in self.named_parameters()}
        found = {name: weight.shape for name, weight in weights.items()}
        if odd := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            raise ValueError(f"tensor {odd[0]} is missing, unexpected or of another shape")
        self.load_state_dict(weights)

    def forward(
        self, taps: Tensor, slots: Tensor, positions: Tensor, attend: Attend | Sequence[Attend]
    ) -> Tensor:
        """Taps [S, K*H], embedded slots [Q, H] and positions [S + Q] -> head inputs [Q, H].

        `attend` is one function for all layers, or one for each. It applies `config.limits`.
        """
        context = self.hidden_norm(self.fc(taps))
        config = self.config
        rope = rotation(positions, config.head_dim, config.rope_theta, config.rope_scaling)
        x = slots.float()
        for index, layer in enumerate(self.layers):
            x = layer(x, context, rope, attend if callable(attend) else attend[index])
        output: Tensor = self.norm(x)
        return output
