"""The DFlash mask, and attention under it: compiled flex on CUDA, SDPA on a CPU.

S is the count of context tokens, A of blocks, B of slots in a block, d the head size.
Queries are the A*B slots. Keys are the S context tokens, then the A*B slots.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries [1, heads, A*B, d], keys and values [1, kv_heads, S + A*B, d] -> the queries' shape."""

# Datacentre cards offer a block 163 KiB or more; workstation cards offer 99.
_ROOMY_SHARED_MEMORY = 160 * 1024
_STRIP = 256


@dataclass(frozen=True)
class Layout:
    starts: Tensor
    """[A] The index at which each block's document begins."""
    anchors: Tensor
    """[A] The index of each block's anchor. A padding block has 0 in both."""
    context_length: int
    block_size: int

    @property
    def shape(self) -> tuple[int, int]:
        queries = len(self.anchors) * self.block_size
        return queries, self.context_length + queries

    def rule(self) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        """Whether a query sees a key, in the form of flex's `mask_mod`.

        A slot sees its document strictly before the anchor, and all of its own block. So even a
        padding block sees something, and its softmax is finite.
        """
        starts, anchors = self.starts, self.anchors
        context_length, block_size = self.context_length, self.block_size

        def sees(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            block = query // block_size
            own = context_length + block * block_size
            in_context = (key >= starts[block]) & (key < anchors[block])
            return in_context | ((key >= own) & (key < own + block_size))

        return sees

    def dense_mask(self, queries: slice = slice(None)) -> Tensor:
        """[A*B, S + A*B] or some of its rows, true where the query sees the key."""
        query, key = (torch.arange(n, device=self.anchors.device) for n in self.shape)
        return self.rule()(None, None, query[queries, None], key[None, :])

    def block_mask(self) -> BlockMask:
        return create_block_mask(self.rule(), None, None, *self.shape, device=self.anchors.device)


def attention(layout: Layout) -> Attend:
    # Flex has no backward on the CPU.
    return sdpa(layout) if layout.anchors.is_cpu else flex(layout)


def sdpa(layout: Layout) -> Attend:
    """A strip of queries at a time, over only the keys that one of them sees.

    Nearly all of the mask is false: a block sees no other block, and no later context.
    """
    strips = []
    for start in range(0, layout.shape[0], _STRIP):
        mask = layout.dense_mask(slice(start, start + _STRIP))
        seen = mask.any(0).nonzero()[:, 0]
        strips.append((seen, torch.where(mask[:, seen], 0.0, -torch.inf)))
    every_seen = torch.cat([seen for seen, _ in strips])
    counts = [len(seen) for seen, _ in strips]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (torch.split(x.index_select(2, every_seen), counts, 2) for x in (key, value))
        parts = zip(torch.split(query, _STRIP, 2), keys, values, strips, strict=True)
        mixed = [
            scaled_dot_product_attention(q, k, v, attn_mask=bias.to(q.dtype), enable_gqa=True)
            for q, k, v, (_, bias) in parts
        ]
        return torch.cat(mixed, 2)

    return attend


def flex(layout: Layout) -> Attend:
    compiled, mask = _compiled_flex(), layout.block_mask()
    options = _kernel_options(layout.anchors.device)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Autocast has done its work on the inputs, and is one guard fewer when off.
        with torch.autocast(query.device.type, enabled=False):
            return compiled(
                query, key, value, block_mask=mask, enable_gqa=True, kernel_options=options
            )

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    # Not `fullgraph`, whose bookkeeping is one counter for the whole process.
    return torch.compile(flex_attention, dynamic=False)


def _kernel_options(device: torch.device) -> dict[str, Any]:
    # Below 128 queries Inductor would pick its decoding kernel, which fits few shapes.
    options: dict[str, Any] = {"FORCE_USE_FLEX_ATTENTION": True}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if getattr(card, "shared_memory_per_block_optin", 0) < _ROOMY_SHARED_MEMORY:
            options["num_stages"] = 2
    return options
