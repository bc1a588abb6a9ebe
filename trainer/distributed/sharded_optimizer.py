"""AdamW with its state split between the ranks: each updates one part of every bucket."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.distributed.buckets import buckets
from trainer.distributed.collectives import Ranks
from trainer.model import Drafter
from trainer.optimizer import MAX_GRAD_NORM, MOMENTS, adam


class ShardedOptimizer:
    def __init__(
        self, drafter: Drafter, ranks: Ranks, saved: Mapping[str, Tensor] | None, source: int | None
    ) -> None:
        """`source` is the rank whose `saved` holds the whole state, or None for a new run."""
        self._ranks, self._buckets = ranks, buckets(drafter, ranks.size)
        self._parts = [b.part(b.flatten(b.weights), ranks.rank).clone() for b in self._buckets]
        self._adam = adam(self._parts)
        if source is not None:
            self._receive(saved, source)

    def _receive(self, saved: Mapping[str, Tensor] | None, source: int) -> None:
        ranks, doing = self._ranks, "sharing the optimizer's state"
        for bucket, part in zip(self._buckets, self._parts, strict=True):
            state = self._adam.state[part]
            if saved:
                state["step"].copy_(saved[f"{bucket.names[0]}.step"])
            ranks.broadcast(state["step"], source, doing)
            for moment in MOMENTS:
                keys = [f"{name}.{moment}" for name in bucket.names]
                flat = bucket.flatten(saved[key] for key in keys) if saved else bucket.empty()
                ranks.broadcast(flat, source, doing)
                state[moment].copy_(bucket.part(flat, ranks.rank))

    def clip(self) -> float:
        """Clip this rank's parts of the gradient, and return the norm of the whole gradient."""
        gradients = []
        for bucket, part in zip(self._buckets, self._parts, strict=True):
            flat = bucket.flatten(w.grad for w in bucket.weights if w.grad is not None)
            part.grad = bucket.part(flat, self._ranks.rank).clone()
            gradients.append(part.grad)
        own = float(torch.nn.utils.get_total_norm(gradients))
        norm = math.hypot(
            *(row[0] for row in self._ranks.all_gather([own], "summing gradient norms"))
        )
        torch.nn.utils.clip_grads_with_norm_(self._parts, MAX_GRAD_NORM, torch.tensor(norm))
        return norm

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        for bucket, part in zip(self._buckets, self._parts, strict=True):
            flat = bucket.empty()
            self._ranks.finish(self._ranks.start_all_gather(flat, part, "sharing the new weights"))
            for weight, view in zip(bucket.weights, bucket.views(flat), strict=True):
                weight.copy_(view)

    def tensors(self, *, wanted: bool = True) -> dict[str, Tensor]:
        """Gather the whole state on the CPU. Every rank must call this, even if not `wanted`."""
        found: dict[str, Tensor] = {}
        for bucket, part in zip(self._buckets, self._parts, strict=True):
            state, flat = self._adam.state[part], bucket.empty()
            for moment in MOMENTS:
                pending = self._ranks.start_all_gather(
                    flat, state[moment], "gathering a checkpoint"
                )
                self._ranks.finish(pending)
                if wanted:
                    for name, view in zip(bucket.names, bucket.views(flat), strict=True):
                        found[f"{name}.{moment}"] = view.to("cpu", copy=True)
                        found[f"{name}.step"] = state["step"].to("cpu", copy=True)
        return found
