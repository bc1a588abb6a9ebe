"""Counting the useful FLOPs of a batch: those of its matrix products, without padding.

A multiplication and an addition are two FLOPs. Attention counts the pairs that its mask allows.
"""

from typing import Any

import numpy as np
from torch import nn

from trainer.attention import Limits
from trainer.data.packing import Batch
from trainer.model import DrafterConfig


class FlopCount:
    """Call it with a batch that is on the CPU. It keeps no reference to the target."""

    def __init__(self, model: Any, config: DrafterConfig) -> None:
        layers = model.model.layers[: max(config.target_layer_ids) + 1]
        self._config = config
        self._target_per_token = sum(_per_token(layer, model.config) for layer in layers)
        self._windows = [
            _window(layer.self_attn, model.config) or config.max_position_embeddings
            for layer in layers
            if hasattr(layer, "self_attn")
        ]
        # A query meets a key in two products: its score, and its share of the value.
        self._per_pair = 4 * config.num_attention_heads * config.head_dim

    def __call__(self, batch: Batch) -> int:
        return self.target(batch) + self.drafter(batch) + self.head(batch)

    def target(self, batch: Batch) -> int:
        """The forward pass up to the last tap."""
        seen = batch.positions[: batch.tokens].numpy() + 1
        pairs = sum(
            self._windows.count(window) * int(seen.clip(max=window).sum())
            for window in set(self._windows)
        )
        return batch.tokens * self._target_per_token + pairs * self._per_pair

    def drafter(self, batch: Batch) -> int:
        """The forward pass, and a backward pass of twice as much. The taps need no gradient."""
        config = self._config
        width, size = config.hidden_size, config.block_size
        # Every block but the padding has its first draft scored.
        offsets = batch.positions.numpy()[batch.anchors.numpy()[batch.scored.numpy()[:, 1]]]
        slots = size * len(offsets)
        pairs = sum(_pairs(offsets, size, limits) for limits in config.limits)
        keys_and_values = 2 * width * config.num_key_value_heads * config.head_dim
        queries_and_output = 2 * width * config.num_attention_heads * config.head_dim
        per_slot = keys_and_values + queries_and_output + 3 * width * config.intermediate_size
        if config.conv_kernel_size:
            # Two projections, each to the kernels of two convolutions.
            per_slot += 4 * width * config.conv_kernel_size * width // config.conv_group_size
        layer = 2 * (batch.tokens * keys_and_values + slots * per_slot)
        fc = 2 * batch.tokens * len(config.target_layer_ids) * width * width
        return 2 * fc + 3 * (config.num_hidden_layers * layer + pairs * self._per_pair)

    def head(self, batch: Batch) -> int:
        """The scored slots' pass through the frozen head and DFlash2's selector, and back."""
        config = self._config
        selector = 6 * config.selector_rank * (config.hidden_size + config.selector_top_k)
        return int(batch.scored.sum()) * (4 * config.hidden_size * config.vocab_size + selector)


def _pairs(contexts: Any, size: int, limits: Limits) -> int:
    """The keys that the slots of one layer see, for blocks whose contexts have these lengths."""
    own = len(contexts) * (size * (size + 1) // 2 if limits.causal else size * size)
    if limits.window:
        return own + int(np.minimum(contexts[:, None], limits.window - 1 - np.arange(size)).sum())
    return own + size * int(contexts.sum())


def _window(attention: nn.Module, config: Any) -> int | None:
    """Mistral and Phi-3 have one window for all layers, which only their config states."""
    common = None if hasattr(config, "layer_types") else getattr(config, "sliding_window", None)
    return getattr(attention, "sliding_window", common)


def _per_token(layer: nn.Module, config: Any) -> int:
    """The FLOPs of a target layer for one token, apart from attention."""
    weights = 0
    for name, weight in layer.named_parameters():
        if ".experts." in name:  # They are stacked.
            weights += weight.numel() // len(weight) * getattr(config, "num_experts_per_tok", 1)
        elif weight.ndim > 1:
            weights += weight.numel()
    if hasattr(layer, "linear_attn") and hasattr(config, "linear_key_head_dim"):
        # The delta rule reads its state with the key, writes it, and reads it with the query.
        state = config.linear_key_head_dim * config.linear_value_head_dim
        weights += 3 * config.linear_num_value_heads * state
    return 2 * weights
