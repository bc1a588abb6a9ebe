"""The DFlash attention mask, and its two kernels: compiled flex on CUDA, SDPA on a CPU.

Shapes: S context tokens, A blocks, B slots in a block, head size d. The queries are the A*B slots.
The keys are the S context tokens, followed by the A*B slots.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries [1, heads, A*B, d], keys and values [1, kv_heads, S + A*B, d] -> the queries' shape."""

# Datacentre GPUs give a thread block 163 KiB or more of shared memory; workstation GPUs give 99.
_LARGE_SHARED_MEMORY = 160 * 1024
_TILE = 128
_STRIP = 256


@dataclass(frozen=True)
class Limits:
    """What a layer hides from a slot, of its context and its block. By default, nothing."""

    window: int | None = None
    """The slot sees only context that is fewer than this many positions back. It is B or more."""
    causal: bool = False
    """The slot sees no later slot."""


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Layout:
    starts: Tensor
    """[A] The index at which each block's document begins."""
    anchors: Tensor
    """[A] The index of each block's anchor. A padding block has 0 in both."""
    context_length: int
    block_size: int
    limits: Limits = NO_LIMITS

    @property
    def shape(self) -> tuple[int, int]:
        queries = len(self.anchors) * self.block_size
        return queries, self.context_length + queries

    def rule(self) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        """Whether a query sees a key, in the form of flex's `mask_mod`.

        A slot sees its document strictly before the anchor, and its own block, within the limits.
        So even a padding slot sees itself, and its softmax is finite.
        """
        starts, anchors = self.starts, self.anchors
        context_length, block_size = self.context_length, self.block_size
        window, causal = self.limits.window, self.limits.causal

        def sees(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            block = query // block_size
            own = context_length + block * block_size
            in_context = (key >= starts[block]) & (key < anchors[block])
            if window:
                in_context = in_context & (anchors[block] + query % block_size - key < window)
            end = context_length + query + 1 if causal else own + block_size
            return in_context | ((key >= own) & (key < end))

        return sees

    def dense_mask(self, queries: slice = slice(None)) -> Tensor:
        """The boolean mask [A*B, S + A*B], or some of its rows. True means the key is seen."""
        query, key = (torch.arange(n, device=self.anchors.device) for n in self.shape)
        return self.rule()(None, None, query[queries, None], key[None, :])

    def block_mask(self) -> BlockMask:
        """Build the same mask as torch's `create_block_mask`, which is not thread-safe.

        That function enters `torch.fx.traceback.annotate`, which edits a dict shared by all threads
        and compiles, and so sometimes fails with `KeyError: 'custom'`.
        """
        queries, keys = self.shape

        def seen_by(slot: int) -> Tensor:
            rows = self.dense_mask(slice(slot, None, self.block_size))
            return pad(rows, (0, -keys % _TILE)).view(len(rows), -1, _TILE)

        def tiles(by_block: Tensor) -> Tensor:
            by_query = by_block.repeat_interleave(self.block_size, dim=0)
            padded = pad(by_query, (0, 0, 0, -queries % _TILE))
            return padded.view(1, 1, -1, _TILE, by_block.shape[1])

        # A block's first slot sees the most of the context and the least of the block, and its last
        # slot the reverse. So those two rows of the mask stand for all. Without limits, one does.
        by_all = by_any = seen_by(0)
        if self.limits != NO_LIMITS:
            last = seen_by(self.block_size - 1)
            by_all, by_any = by_all & last, by_any | last
        full = tiles(by_all.all(2)).all(3)
        partial = tiles(by_any.any(2)).any(3) & ~full
        lists: dict[str, Any] = {}
        for name, chosen in {
            "kv": partial,
            "q": partial.mT,
            "full_kv": full,
            "full_q": full.mT,
        }.items():
            marks = chosen.int().contiguous()
            lists[f"{name}_num_blocks"] = marks.sum(-1, dtype=torch.int32)
            lists[f"{name}_indices"] = marks.argsort(dim=-1, descending=True, stable=True).int()
        return BlockMask(self.shape, **lists, BLOCK_SIZE=(_TILE, _TILE), mask_mod=self.rule())


Kernel = Callable[[Layout], Attend]


def for_layers(kernel: Kernel, layout: Layout, limits: Sequence[Limits]) -> list[Attend]:
    """Return each layer's attention. Layers with the same limits share one mask."""
    built = {kind: kernel(replace(layout, limits=kind)) for kind in dict.fromkeys(limits)}
    return [built[kind] for kind in limits]


def attention(layout: Layout) -> Attend:
    # Flex has no backward on the CPU.
    return sdpa(layout) if layout.anchors.is_cpu else flex(layout)


def sdpa(layout: Layout) -> Attend:
    """Attend with one strip of queries at a time, over only the keys that the strip can see.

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


def dense(layout: Layout) -> Attend:
    """SDPA under the whole mask. It has fixed shapes, so compiled layers can use it on a CPU."""
    mask = layout.dense_mask()
    return lambda q, k, v: scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)


def flex(layout: Layout) -> Attend:
    compiled, mask = _compiled_flex(), layout.block_mask()

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = _kernel_options(query.device, query.dtype, query.shape[-1])
        # The output gets the queries' layout, and in this one the next product needs no copy of it.
        query = query.transpose(1, 2).contiguous().transpose(1, 2)
        # The inputs are already cast, and with autocast off the compiled code has one guard fewer.
        with torch.autocast(query.device.type, enabled=False):
            return compiled(
                query, key, value, block_mask=mask, enable_gqa=True, kernel_options=options
            )

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    # Not `fullgraph`, whose bookkeeping is one counter for the whole process.
    return torch.compile(flex_attention, dynamic=False)


def _kernel_options(device: torch.device, dtype: torch.dtype, head_dim: int) -> dict[str, Any]:
    # Below 128 queries Inductor would pick its decoding kernel, which fits few shapes.
    options: dict[str, Any] = {"FORCE_USE_FLEX_ATTENTION": True}
    if device.type != "cuda":
        return options
    gpu = torch.cuda.get_device_properties(device)
    if getattr(gpu, "shared_memory_per_block_optin", 0) >= _LARGE_SHARED_MEMORY:
        return options
    # Inductor gives Ampere and Ada workstation GPUs an A100's settings. In fp32 its backward
    # tiles are already the smallest.
    options["fwd_num_stages"] = 2
    if dtype != torch.float32 and head_dim > 128:
        options |= {f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")}
    elif dtype != torch.float32 and head_dim > 64:
        options["bwd_num_stages"] = 1
    return options
