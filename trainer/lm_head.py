"""The target's embedding and output head, and a chunked cross-entropy through that head.

Shapes: hidden size H, vocabulary size V.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Enough rows for a matrix product at full speed. A whole batch over Qwen3's vocabulary has 1.2
# billion logits.
_ROWS_AT_ONCE = {"cpu": 256, "cuda": 1024}


@dataclass(frozen=True)
class FrozenHead:
    """The target's frozen matrices, each [V, H]. A tied target has one tensor in both places."""

    embedding: Tensor
    head: Tensor

    @staticmethod
    def of(model: Any) -> "FrozenHead":
        return FrozenHead(model.get_input_embeddings().weight, model.get_output_embeddings().weight)

    def to(self, device: torch.device) -> "FrozenHead":
        moved = self.embedding.to(device)
        return FrozenHead(moved, moved if self.head is self.embedding else self.head.to(device))

    @torch.no_grad()
    def score(
        self,
        hidden: Tensor,
        labels: Tensor,
        gradient: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Hidden states [..., H] -> each one's cross-entropy, and whether its argmax is its label.

        `gradient`, contiguous and shaped like `hidden`, receives each cross-entropy's gradient.
        The head is frozen, so that is (softmax - one-hot) @ head, and no logits are kept.
        `candidates`, contiguous and [..., C], receives the C likeliest tokens, the best first.
        """
        head = self.head
        states, wanted = hidden.flatten(0, -2).to(head.dtype), labels.reshape(-1, 1)
        losses = states.new_empty(wanted.shape, dtype=torch.float32)
        predicted = torch.empty_like(wanted)
        at_once = min(len(states), _ROWS_AT_ONCE.get(head.device.type, 1024))
        # In fp32 these are one tensor, and every step below works in place.
        native = head.new_empty(at_once, len(head))
        fp32 = native.float()
        for start in range(0, len(states), at_once):
            rows = slice(start, start + at_once)
            label, count = wanted[rows], len(wanted[rows])
            logits = fp32[:count].copy_(torch.mm(states[rows], head.T, out=native[:count]))
            if candidates is not None:
                candidates.flatten(0, -2)[rows] = logits.topk(candidates.shape[-1]).indices
            top, predicted[rows] = logits.max(1, keepdim=True)
            gap = top - logits.gather(1, label)
            probabilities = torch.softmax(logits, 1, out=logits)
            # Computed from the top token, whose probability cannot underflow as the label's can.
            losses[rows] = gap - probabilities.gather(1, predicted[rows]).log()
            if gradient is not None:
                probabilities.scatter_(1, label, probabilities.gather(1, label) - 1)
                gradient.flatten(0, -2)[rows] = native[:count].copy_(probabilities) @ head
        return losses.view(labels.shape), predicted.view(labels.shape) == labels
