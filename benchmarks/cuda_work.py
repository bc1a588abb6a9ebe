"""The FLOPs and bytes of the operations that the mock CUDA runtime sees, and the time they imply.

docs/trainer/counts.md explains the rules and the rates.
"""

import math
import re
import threading
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from tests.mock_cuda.operations import Operation
from trainer.attention import Layout
from trainer.data.packing import Batch
from trainer.model import DrafterConfig

BYTES = "bytes"
# What an H100 is assumed to reach in a second: FLOPs of each kind, and bytes.
RATES = {"GEMM": 700e12, "dense": 170e12, "flash": 330e12, "flex": 250e12, BYTES: 2600e9}

_TILE = 128
# With about a thousand rows in flight, longer ones overflow an H100's 50 MB of L2 cache.
_CACHED_ROW_BYTES = 48 * 1024
_GEMMS = ("aten.mm", "aten.bmm", "aten.addmm")
_GATHERS = ("aten.gather", "aten.embedding", "aten.index", "aten.index_select")
_OVERWRITES = ("aten.copy_", "aten.fill_", "aten.zero_")


class Work:
    """Observes the operations that train on `batches`, and sums them by phase, kind and name."""

    def __init__(self, batches: Sequence[Batch], config: DrafterConfig) -> None:
        self.amounts: Counter[tuple[str, str, str]] = Counter()
        self._vocabulary = config.vocab_size
        per_tile = 4 * _TILE**2 * config.num_attention_heads * config.head_dim
        # Both kernels skip tiles by values on the GPU, which the mock does not have.
        self._flash = round(per_tile * fmean(map(_causal_tiles, batches)))
        self._flex = round(per_tile * fmean(map(_flex_tiles, batches)))

    def __call__(self, operation: Operation) -> None:
        if operation.launched or _is_copy_on_gpu(operation):
            phase = self._phase(operation)
            for kind, amount in self._cost(operation, phase).items():
                self.amounts[phase, kind, operation.name] += amount

    def _phase(self, operation: Operation) -> str:
        thread = threading.current_thread().name.partition("-")[0]
        if thread == "drafter":
            shapes = [x.shape for x in operation.reads + operation.writes]
            is_head = operation.name != "aten.embedding" and any(
                self._vocabulary in s for s in shapes
            )
            return "head" if is_head else "drafter forward"
        return {"target": "target", "MainThread": "optimizer"}.get(thread, "drafter backward")

    def _cost(self, operation: Operation, phase: str) -> dict[str, int]:
        name, reads, given = operation.name, operation.reads, operation.arguments
        if name in _GEMMS:
            return {"GEMM": 2 * reads[-2].numel() * reads[-1].shape[-1]}
        if name == "dflash_trainer.add_product":
            flops = 2 * given["total"].numel() * len(given["x"])
            return {"GEMM": flops, BYTES: 2 * _size(given["total"])}
        if name == "dflash_trainer.packed_attention":
            return {"flash": self._flash}
        if "scaled_dot_product" in name:
            flops = 4 * given["query"].numel() * given["key"].shape[2]
            return {"flash": flops // 2} if given.get("is_causal") else {"dense": flops}
        if name.startswith("triton_tem"):
            # The backward pass has five matrix products to the forward's two.
            return {"flex": self._flex * 5 // 2 if phase == "drafter backward" else self._flex}
        return {BYTES: _bytes(operation)}


def _is_copy_on_gpu(operation: Operation) -> bool:
    is_copy = operation.name in ("aten.copy_", "aten._to_copy", "aten.clone")
    return is_copy and all(x.is_cuda for x in operation.reads + operation.writes)


def _bytes(operation: Operation) -> int:
    name = operation.name
    read, written = (sum(map(_size, side)) for side in (operation.reads, operation.writes))
    if name in _GATHERS:
        return 2 * written
    if name in _OVERWRITES:
        return read
    if name == "aten.scatter_":
        return 2 * _size(operation.arguments["index"])
    if name == "aten._fused_adamw_":  # It reads the gradients, and does not write them.
        return read + written - sum(map(_size, operation.arguments["grads"]))
    if name.endswith("_like"):
        return written
    if "softmax" in name and not operation.source:  # For the maximum, the sum and the result.
        return 3 * read + written
    return read + written + _read_again(operation)


def _read_again(operation: Operation) -> int:
    """A compiled reduction reads a long row from memory once for each loop that loads it."""
    loops = re.findall(r"^    for r0_offset.*\n((?:\n|        .*\n)+)", operation.source, re.M)
    again = 0
    for name, x in operation.arguments.items() if loops else ():
        if (
            isinstance(x, Tensor)
            and operation.arguments["r0_numel"] * x.itemsize > _CACHED_ROW_BYTES
        ):
            again += max(0, sum(f"tl.load({name} +" in loop for loop in loops) - 1) * _size(x)
    return again


def _size(x: Tensor) -> int:
    """A broadcast dimension is read once."""
    stored = [size for size, step in zip(x.shape, x.stride(), strict=True) if step]
    return x.itemsize * math.prod(stored) if x.is_cuda else 0


def _causal_tiles(batch: Batch) -> int:
    starts = (batch.positions == 0).nonzero()[:, 0]
    sides = (starts.diff(append=torch.tensor([len(batch.ids)])) + _TILE - 1) // _TILE
    return int((sides * (sides + 1) // 2).sum())


def _flex_tiles(batch: Batch) -> int:
    starts = batch.anchors - batch.positions[batch.anchors]
    mask = Layout(starts, batch.anchors, len(batch.ids), batch.labels.shape[1]).block_mask()
    assert mask.full_kv_num_blocks is not None
    return int(mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum())
