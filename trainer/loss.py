"""The DFlash loss for one batch, as sums that the caller divides once per step.

Shapes: S tokens, A blocks, B slots in a block, hidden size H, K tapped target layers.
"""

from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import embedding

from trainer.attention import Kernel, Layout, attention
from trainer.data.packing import Batch
from trainer.devices import precision
from trainer.lm_head import FrozenHead
from trainer.model import Drafter


@dataclass(frozen=True)
class Sums:
    loss: float = 0.0
    weight: float = 0.0
    correct: float = 0.0
    slots: float = 0.0
    tokens: int = 0
    cursor: int = 0
    """The largest `Batch.cursor` among the batches summed."""

    def __add__(self, other: "Sums") -> "Sums":
        totals = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))
        return replace(Sums(*totals), cursor=max(self.cursor, other.cursor))


@dataclass(frozen=True)
class Weighting:
    """The weight of each drafted slot. A late draft only helps if all earlier ones are right."""

    kind: str = "decay"
    gamma: float | None = None

    def __call__(self, losses: Tensor, scored: Tensor) -> Tensor:
        """Map the losses of slots 1 and up, and their scored mask, to weights. All [A, B-1]."""
        if self.kind == "dpace":
            # D-PACE: a slot's share in the expected count of accepted drafts, smoothed.
            confidence = torch.where(scored, 0.5 * torch.exp(-losses) + 0.5, 1.0)
            reached = confidence.cumprod(1) * scored
            return reached.flip(1).cumsum(1).flip(1) * scored
        block_size = scored.shape[1] + 1
        # Piecewise linear through the paper's gammas: 4, 5 and 7 for blocks of 8, 10 and 16.
        gamma = self.gamma or min(block_size / 2, (block_size + 5) / 3)
        return scored * torch.exp(-torch.arange(block_size - 1, device=scored.device) / gamma)


def draft(
    drafter: Drafter,
    frozen_head: FrozenHead,
    batch: Batch,
    taps: Tensor,
    kernel: Kernel | None = None,
) -> Tensor:
    """Run the drafter on taps [S, K*H]. Returns the head's input for the drafts, [A, B-1, H]."""
    blocks, block_size = batch.labels.shape
    ids = torch.full_like(batch.labels, drafter.config.mask_token_id)
    ids[:, 0] = batch.labels[:, 0]
    offsets = batch.positions[batch.anchors]
    slot_positions = offsets[:, None] + torch.arange(block_size, device=offsets.device)
    layout = Layout(batch.anchors - offsets, batch.anchors, len(batch.ids), block_size)
    with precision(taps):
        hidden: Tensor = drafter(
            taps,
            embedding(ids.flatten(), frozen_head.embedding),
            torch.cat([batch.positions, slot_positions.flatten()]),
            (kernel or attention)(layout),
        )
    return hidden.view(blocks, block_size, -1)[:, 1:]


def backpropagate(
    drafter: Drafter,
    frozen_head: FrozenHead,
    batch: Batch,
    taps: Tensor,
    weighting: Weighting,
    kernel: Kernel | None = None,
) -> Tensor:
    """Add the gradient of the batch's weighted sum of cross-entropies to the drafter's `.grad`.

    Returns the first four fields of `Sums`, without waiting for the device.
    """
    hidden = draft(drafter, frozen_head, batch, taps, kernel)
    scored, gradient = batch.scored[:, 1:], hidden.new_empty(hidden.shape)
    losses, correct = frozen_head.score(hidden, batch.labels[:, 1:], gradient)
    weights = weighting(losses, scored)
    torch.autograd.backward(hidden, gradient.mul_(weights[..., None]))
    return torch.stack(
        [(losses * weights).sum(), weights.sum(), (correct & scored).sum(), scored.sum()]
    )


def accumulate(
    drafter: Drafter, frozen_head: FrozenHead, batch: Batch, taps: Tensor, weighting: Weighting
) -> Sums:
    """Like `backpropagate`, but wait for the device and return the batch's `Sums`."""
    sums = Sums(*backpropagate(drafter, frozen_head, batch, taps, weighting).tolist())
    return replace(sums, tokens=batch.tokens, cursor=batch.cursor)
