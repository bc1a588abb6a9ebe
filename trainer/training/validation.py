"""Validating a drafter on held-out documents."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from trainer.data.packing import Batch, Shape, every_anchor
from trainer.data.tokenization import Documents
from trainer.distributed.collectives import Ranks
from trainer.loss import Weighting
from trainer.training.pipeline import Pipeline


@dataclass(frozen=True)
class Measures:
    """Validation results. The field names are keys of metrics.jsonl."""

    held_out_loss: float
    """Always weighted by the paper's decay, so that runs with other weightings can be compared."""
    held_out_slot_acc: list[float | None]
    """For slots 1 and up; None for a slot that no response is long enough to reach."""
    acceptance_length: float

    def summary(self) -> str:
        slots = " ".join("-" if x is None else f"{x:.2f}" for x in self.held_out_slot_acc)
        return (
            f"held-out: loss {self.held_out_loss:.4f}, "
            f"acceptance length {self.acceptance_length:.2f}, accuracy by slot {slots}"
        )


def measure(
    pipeline: Pipeline, sources: Sequence[Documents], shape: Shape, ranks: Ranks | None = None
) -> Measures:
    """Validate the drafter. Each rank takes a share of the documents, and all get the result."""
    ranks = ranks or Ranks()
    loss = weight = 0.0
    hits, slots = torch.zeros(2, shape.block_size - 1)
    lengths: list[float] = []
    groups = itertools.chain.from_iterable(every_anchor(s, shape) for s in sources)
    for group in itertools.islice(groups, ranks.rank, None, ranks.size):
        accepted: dict[int, int] = {}
        for batch, (losses, correct) in zip(group, pipeline.score(group), strict=True):
            scored = batch.scored[:, 1:]
            weights = Weighting()(losses, scored)
            loss, weight = loss + float((losses * weights).sum()), weight + float(weights.sum())
            hits += (correct & scored).sum(0)
            slots += scored.sum(0)
            accepted |= _accepted(batch, correct & scored)
        lengths += map(fmean, acceptance_lengths(accepted))
    own = [loss, weight, math.fsum(lengths), len(lengths), *hits.tolist(), *slots.tolist()]
    loss, weight, gained, responses, *counts = map(
        sum, zip(*ranks.all_gather(own, "validating"), strict=True)
    )
    pairs = zip(counts[: len(hits)], counts[len(hits) :], strict=True)
    return Measures(loss / weight, [h / n if n else None for h, n in pairs], gained / responses)


def _accepted(batch: Batch, hits: Tensor) -> dict[int, int]:
    real = batch.scored[:, 1]
    return dict(
        zip(batch.anchors[real].tolist(), hits.cumprod(1).sum(1)[real].tolist(), strict=True)
    )


def acceptance_lengths(accepted: dict[int, int]) -> Iterator[list[int]]:
    """Simulate speculative decoding, and yield each response's tokens gained per verification.

    `accepted` maps each anchor to its count of leading correct drafts. On a response that the
    target wrote greedily, the result is what real decoding would gain.
    """
    # A response's last token is never an anchor, so consecutive anchors are one response.
    for position in [anchor for anchor in accepted if anchor - 1 not in accepted]:
        last = next(p for p in itertools.count(position) if p not in accepted)
        gains = []
        while position < last:
            gains.append(min(accepted[position] + 1, last - position))
            position += gains[-1]
        yield gains
