"""The DFlash objective for one batch, as sums that the caller divides once a step.

S is the token budget, A the count of anchors, B the block size, H the width, V the vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, linear

from trainer.attention import Layout, attention
from trainer.batches import Batch
from trainer.model import Drafter

# Logits are scored this many at a time. A whole batch over Qwen3's vocabulary has 1.2 billion.
_LOGITS_AT_ONCE = 2**27


@dataclass(frozen=True)
class Vocabulary:
    """The target's frozen matrices, each [V, H]. A tied target has one tensor in both places."""

    embedding: Tensor
    head: Tensor

    def to(self, device: torch.device) -> "Vocabulary":
        moved = self.embedding.to(device)
        return Vocabulary(moved, moved if self.head is self.embedding else self.head.to(device))


@dataclass(frozen=True)
class Sums:
    loss: float = 0.0
    weight: float = 0.0
    correct: float = 0.0
    slots: float = 0.0
    tokens: int = 0
    cursor: int = 0
    """The furthest `Batch.cursor` among the batches summed."""

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.loss + other.loss,
            self.weight + other.weight,
            self.correct + other.correct,
            self.slots + other.slots,
            self.tokens + other.tokens,
            max(self.cursor, other.cursor),
        )


def slot_weights(scored: Tensor) -> Tensor:
    """[A, B] -> exp(-(k - 1) / gamma) for each scored slot k, and 0 for the others."""
    block_size = scored.shape[1]
    # The two lines through the paper's gammas: 4, 5 and 7 for blocks of 8, 10 and 16.
    gamma = min(block_size / 2, (block_size + 5) / 3)
    slots = torch.arange(block_size, device=scored.device)
    return scored * torch.exp(-(slots - 1) / gamma)


def draft(drafter: Drafter, vocabulary: Vocabulary, batch: Batch, taps: Tensor) -> Tensor:
    """Taps [S, K*H] -> the head's input for every slot of the batch, [A, B, H]."""
    blocks, block_size = batch.labels.shape
    ids = torch.full_like(batch.labels, drafter.config.mask_token_id)
    ids[:, 0] = batch.labels[:, 0]
    offsets = batch.positions[batch.anchors]
    slot_positions = offsets[:, None] + torch.arange(block_size, device=offsets.device)
    layout = Layout(batch.anchors - offsets, batch.anchors, len(batch.ids), block_size)
    with torch.autocast(taps.device.type, torch.bfloat16, enabled=taps.dtype == torch.bfloat16):
        hidden: Tensor = drafter(
            taps,
            embedding(ids.flatten(), vocabulary.embedding),
            torch.cat([batch.positions, slot_positions.flatten()]),
            attention(layout),
        )
    return hidden.view(blocks, block_size, -1)


def accumulate(drafter: Drafter, vocabulary: Vocabulary, batch: Batch, taps: Tensor) -> Sums:
    """Add the gradient of the batch's weighted sum of cross-entropies to the drafter's `.grad`."""
    hidden = draft(drafter, vocabulary, batch, taps)[:, 1:]
    labels, weights = batch.labels[:, 1:], slot_weights(batch.scored)[:, 1:]
    blocks = max(1, _LOGITS_AT_ONCE // (labels.shape[1] * len(vocabulary.head)))
    totals = torch.zeros(4, device=hidden.device)
    gradients = []
    for part, label, weight in zip(
        *(torch.split(x, blocks) for x in (hidden.detach(), labels, weights)), strict=True
    ):
        part.requires_grad_()
        label, weight = label.flatten(), weight.flatten()
        logits = linear(part.flatten(0, 1).to(vocabulary.head.dtype), vocabulary.head).float()
        loss = (cross_entropy(logits, label, reduction="none") * weight).sum()
        gradients += torch.autograd.grad(loss, part)
        scored = weight > 0
        correct = (logits.argmax(-1) == label) & scored
        totals += torch.stack([loss.detach(), weight.sum(), correct.sum(), scored.sum()])
    torch.autograd.backward(hidden, torch.cat(gradients))
    loss_sum, weight_sum, correct_sum, slots = totals.tolist()
    return Sums(loss_sum, weight_sum, correct_sum, slots, batch.tokens, batch.cursor)
