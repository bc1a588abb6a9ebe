"""Summing a step's gradients over all replicas and ranks, overlapped with the backward pass.

Between threads this is a reduce-scatter: each weight's gradients go straight to the replica that
owns the weight, and are added there in the replicas' order, so that a run repeats exactly.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from queue import Queue
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from trainer.devices import on_streams
from trainer.distributed.buckets import Bucket, buckets
from trainer.distributed.collectives import Pending, Ranks
from trainer.distributed.routes import Copy, Routes, mark
from trainer.loss import Sums
from trainer.model import Drafter
from trainer.tuned.drafter import main_grads
from trainer.utils.threads import ThreadGroup

_DOING = "summing gradients"


class GradientSync:
    """Sums the gradients from the main thread. With `sharded`, a rank gets only its own part."""

    def __init__(
        self,
        replicas: Sequence[Drafter],
        batches: int,
        ranks: Ranks,
        *,
        sharded: bool,
        master: Drafter | None = None,
        owners: Mapping[str, int] | None = None,
        routes: Routes | None = None,
    ) -> None:
        """Create this after the warm-up. A step's `batches` go to the replicas in turn.

        By default the first replica is the master, and owns every weight.
        """
        self._ranks, self._sharded = ranks, sharded
        self._owners, self._routes = owners or {}, routes or Routes()
        self._buckets = buckets(master or replicas[0], ranks.size)
        self._pending: list[Pending] = []
        self._replicas = [
            [
                _WatchedBucket(bucket, main_grads(replica), len(range(i, batches, len(replicas))))
                for bucket in buckets(replica, ranks.size)
            ]
            for i, replica in enumerate(replicas[:batches])
        ]
        # On the default streams, a sum would wait for the rest of the backward pass.
        gpus = {weight.device for r in replicas for weight in r.parameters() if weight.is_cuda}
        overlaps = len(self._replicas) > 1 or ranks.has_peers
        self._streams = [torch.cuda.Stream(gpu) for gpu in gpus if overlaps]  # type: ignore[no-untyped-call]

    def start(self, threads: ThreadGroup) -> None:
        """Start summing each bucket as soon as every replica's last backward pass has filled it."""
        for bucket, *watched in zip(self._buckets, *self._replicas, strict=True):
            taken = [replica.take(threads) for replica in watched]
            with on_streams(self._streams):
                totals = [self._sum(name, [t.pop(name) for t in taken]) for name in bucket.names]
                if self._ranks.has_peers:
                    totals = self._start_between_ranks(bucket, totals)
            for weight, total in zip(bucket.weights, totals, strict=True):
                weight.grad = total

    def finish(self, own: Sums) -> Sums:
        """Return the sums of all ranks, and leave the gradient of the mean loss on the master."""
        started, self._pending = self._pending, []
        for pending in started:
            self._ranks.finish(pending)
        for stream in self._streams:
            stream.synchronize()
        rows = self._ranks.all_gather(astuple(own), "summing losses")
        sums = Sums()
        for loss, weight, correct, slots, tokens, cursor in rows:
            sums += Sums(loss, weight, correct, slots, int(tokens), int(cursor))
        for bucket in self._buckets:
            for gradient in (w.grad for w in bucket.weights if w.grad is not None):
                gradient /= sums.weight
        return sums

    def _sum(self, name: str, gradients: list[Copy]) -> Tensor:
        total = gradients.pop(self._owners.get(name, 0)).wait()
        for other in gradients:
            route = self._routes.between(other.tensor.device, total.device)
            total += route.start(other.tensor, after=other.arrival).wait()
        return total

    def _start_between_ranks(self, bucket: Bucket, totals: list[Tensor]) -> list[Tensor]:
        ranks, flat = self._ranks, bucket.flatten(totals)
        if self._sharded:
            pending = ranks.start_reduce_scatter(bucket.part(flat, ranks.rank), flat, _DOING)
        else:
            pending = ranks.start_all_reduce(flat, _DOING)
        self._pending.append(pending)
        return bucket.views(flat)


class _WatchedBucket:
    """One replica's bucket, with autograd hooks that signal when its gradients are complete."""

    def __init__(self, bucket: Bucket, cast: Mapping[str, Tensor], batches: int) -> None:
        self._bucket, self._cast = bucket, cast
        self._complete: Queue[Any] = Queue()
        self._arrivals, self._per_step = itertools.count(1), batches * len(bucket.weights)
        # A node's hook also runs for a cast weight, whose gradient does not pass through autograd.
        self._nodes = [get_gradient_edge(weight).node for weight in bucket.weights]
        for node in self._nodes:
            node.register_hook(self._arrived)

    def _arrived(self, *_: Any) -> None:
        if next(self._arrivals) % self._per_step == 0:
            self._complete.put(mark(self._bucket.weights[0].device))

    def take(self, threads: ThreadGroup) -> dict[str, Copy]:
        ready, taken = threads.get(self._complete), {}
        for name, weight in zip(self._bucket.names, self._bucket.weights, strict=True):
            gradient, weight.grad = self._cast.get(name, weight.grad), None
            assert gradient is not None, "the backward pass has reached every weight"
            taken[name] = Copy(gradient, ready)
        return taken
