"""The cross-entropy through the frozen head, with one compiled pass over each chunk of logits.

Shapes: R rows in a chunk, hidden size H, vocabulary size V.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.lm_head import FrozenHead
from trainer.tuned.parts import Tuning

_MAX_ROWS = 1024


@dataclass(frozen=True)
class FusedHead(FrozenHead):
    """Keeps the logits in the head's dtype, where the reference makes fp32 copies of them."""

    tuning: Tuning

    @torch.no_grad()
    def score(
        self,
        hidden: Tensor,
        labels: Tensor,
        gradient: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        head, compiled = self.head, self.tuning.compile(_cross_entropy)
        states, wanted = hidden.to(head.dtype).flatten(0, -2), labels.flatten()
        losses = states.new_empty(wanted.shape, dtype=torch.float32)
        predicted = torch.empty_like(wanted)
        size = math.ceil(len(states) / math.ceil(len(states) / _MAX_ROWS))
        for start in range(0, len(states), size):
            # All chunks have one shape, so the last one may overlap the one before it.
            rows = slice(min(start, len(states) - size), start + size)
            logits = states[rows] @ head.T
            if candidates is not None:
                candidates.flatten(0, -2)[rows] = logits.topk(candidates.shape[-1]).indices
            # The clone is aligned in memory, as Inductor's kernels assume.
            losses[rows], predicted[rows], slopes = compiled(logits, wanted[rows].clone())
            del logits
            if gradient is not None:
                gradient.flatten(0, -2)[rows] = slopes @ head
            del slopes
        return losses.view(labels.shape), predicted.view(labels.shape) == labels


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Logits [R, V] and labels [R] -> losses [R], argmaxes [R], and softmax - one-hot [R, V]."""
    exact = logits.float()
    log_probabilities = exact.log_softmax(1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    losses = -log_probabilities.gather(1, labels[:, None])[:, 0]
    slopes = log_probabilities.exp() - is_label.float()
    return losses, exact.argmax(1), slopes.to(logits.dtype)
