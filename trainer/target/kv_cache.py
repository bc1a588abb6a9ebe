"""The target's cache for decoding: keys and values, and any recurrent state."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

# What the installed transformers can do with the state of a recurrent layer.
CACHES_RECURRENT_STATE = hasattr(cache_utils, "LinearAttentionLayer")
REWINDS_RECURRENT_STATE = hasattr(DynamicCache, "get_recurrent_states_to_keep")

# Where a sliding window cannot be rewound, its layer keeps every key, and the mask hides the old.
_REWINDS_WINDOWS = hasattr(DynamicSlidingWindowLayer, "activate_past_recording")
_KEPT_WHOLE = (DynamicLayer,) if _REWINDS_WINDOWS else (DynamicLayer, DynamicSlidingWindowLayer)
_SPARE_TOKENS = 64


class Cache:
    def __init__(self, trunk: Any) -> None:
        """`trunk` is the target without its head."""
        self._trunk = trunk
        # transformers is renaming this argument.
        known = inspect.signature(trunk.forward).parameters
        self._keyword = "cache" if "cache" in known else "past_key_values"
        self._cache: Any = DynamicCache(config=trunk.config)
        self._cache.layers = [
            _GrowingLayer() if type(layer) in _KEPT_WHOLE else layer for layer in self._cache.layers
        ]

    def extend(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        """Run the target on the next ids [rows, T]. Returns the head's input, [rows, T, H]."""
        memory = {self._keyword: self._cache, "use_cache": True}
        hidden: Tensor = self._trunk(input_ids=ids, **memory, **inputs).last_hidden_state
        return hidden

    def keep_rows(self, rows: Tensor) -> None:
        # From the host, since the layers of a split target would each copy them between GPUs.
        self._cache.reorder_cache(rows.cpu())

    def enable_rewind(self, tokens: int) -> None:
        """Record what `rewind` needs, since recurrent and sliding-window layers overwrite it."""
        if hasattr(self._cache, "activate_past_recording"):
            options = {"recurrent_states_to_keep": tokens} if REWINDS_RECURRENT_STATE else {}
            self._cache.activate_past_recording(**options)

    def rewind(self, tokens: int) -> None:
        """Drop the last tokens. Call it after every `extend`, even with 0, to free the record."""
        if tokens or hasattr(self._cache, "activate_past_recording"):
            self._cache.crop(-tokens)


class _GrowingLayer(DynamicLayer):
    """Appends in place. DynamicLayer copies all its keys and values for each new token."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers = (_Buffer(), _Buffer())

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = self._buffers[0].append(self.keys, key_states)
        self.values = self._buffers[1].append(self.values, value_states)
        return self.keys, self.values


class _Buffer:
    def __init__(self) -> None:
        self._storage = torch.empty(0, 0, 0, 0)

    def append(self, old: Tensor | None, new: Tensor) -> Tensor:
        """Concatenate [rows, heads, T, d] along T, in place if `old` is in this buffer."""
        if old is None or not old.numel():
            old = new[:, :, :0]
        rows, heads, used, width = old.shape
        total = used + new.shape[2]
        if old.data_ptr() != self._storage.data_ptr() or total > self._storage.shape[2]:
            self._storage = new.new_empty(rows, heads, total + _SPARE_TOKENS, width)
            self._storage[:, :, :used] = old
        self._storage[:, :, used:total] = new
        return self._storage[:, :, :total]
