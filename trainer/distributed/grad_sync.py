"""Summing a step's gradients over all replicas and ranks, overlapped with the backward pass."""

import itertools
from collections.abc import Sequence
from dataclasses import astuple
from queue import Queue

from torch import Tensor

from trainer.distributed.buckets import Bucket, buckets
from trainer.distributed.collectives import Pending, Ranks
from trainer.loss import Sums
from trainer.model import Drafter
from trainer.utils.threads import ThreadGroup

_DOING = "summing gradients"


class GradientSync:
    """Sums the gradients from the main thread. With `sharded`, a rank gets only its own part."""

    def __init__(
        self, replicas: Sequence[Drafter], batches: int, ranks: Ranks, *, sharded: bool
    ) -> None:
        """Create this after the warm-up. A step's `batches` go to the replicas in turn."""
        self._ranks, self._sharded = ranks, sharded
        self._pending: list[tuple[Tensor, Pending]] = []
        self._replicas = [
            [
                _WatchedBucket(bucket, len(range(index, batches, len(replicas))))
                for bucket in buckets(replica, ranks.size)
            ]
            for index, replica in enumerate(replicas[:batches])
        ]

    def start(self, threads: ThreadGroup) -> None:
        """Start summing each bucket as soon as every replica's last backward pass has filled it."""
        for master, *others in zip(*self._replicas, strict=True):
            flat = master.take(threads)
            for other in others:
                flat += other.take(threads).to(flat.device)
            bucket = master.bucket
            for weight, view in zip(bucket.weights, bucket.views(flat), strict=True):
                weight.grad = view
            if self._sharded:
                part = bucket.part(flat, self._ranks.rank)
                self._pending.append((flat, self._ranks.start_reduce_scatter(part, flat, _DOING)))
            else:
                self._pending.append((flat, self._ranks.start_all_reduce(flat, _DOING)))

    def finish(self, own: Sums) -> Sums:
        """Return the sums of all ranks, and leave the gradient of the mean loss on the master."""
        started, self._pending = self._pending, []
        for _, pending in started:
            self._ranks.finish(pending)
        rows = self._ranks.all_gather(astuple(own), "summing losses")
        sums = Sums()
        for loss, weight, correct, slots, tokens, cursor in rows:
            sums += Sums(loss, weight, correct, slots, int(tokens), int(cursor))
        for flat, _ in started:
            flat /= sums.weight
        return sums


class _WatchedBucket:
    """One replica's bucket, with autograd hooks that signal when its gradients are complete."""

    def __init__(self, bucket: Bucket, batches: int) -> None:
        self.bucket = bucket
        self._complete: Queue[None] = Queue()
        self._arrivals, self._per_step = itertools.count(1), batches * len(bucket.weights)
        for weight in bucket.weights:
            weight.register_post_accumulate_grad_hook(self._arrived)  # type: ignore[no-untyped-call]

    def _arrived(self, _weight: Tensor) -> None:
        if next(self._arrivals) % self._per_step == 0:
            self._complete.put(None)

    def take(self, threads: ThreadGroup) -> Tensor:
        threads.get(self._complete)
        weights = self.bucket.weights
        flat = self.bucket.flatten(w.grad for w in weights if w.grad is not None)
        for weight in weights:
            weight.grad = None
        return flat
