"""The loss for one batch, as sums that the caller divides once per step.

Shapes: S tokens, A blocks, B slots in a block, hidden size H, K tapped target layers, and C
candidates for a slot.
"""

from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding

from trainer.attention import Kernel, Layout, attention, for_layers
from trainer.data.packing import Batch
from trainer.devices import precision
from trainer.lm_head import FrozenHead
from trainer.model import CandidateSelector, Drafter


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
            for_layers(kernel or attention, layout, drafter.config.limits),
        )
    return hidden.view(blocks, block_size, -1)[:, 1:]


@dataclass(frozen=True)
class Scores:
    """How each draft did. All are [A, B-1]."""

    head_losses: Tensor
    selector_losses: Tensor | None
    """Only DFlash2 has them. Autograd tracks these, unlike the head's."""
    correct: Tensor
    """Whether decoding drafts the label, if the drafts before it are right."""

    @property
    def losses(self) -> Tensor:
        if self.selector_losses is None:
            return self.head_losses
        return self.head_losses + self.selector_losses.detach()


def score(
    drafter: Drafter,
    frozen_head: FrozenHead,
    hidden: Tensor,
    labels: Tensor,
    gradient: Tensor | None = None,
) -> Scores:
    """Score `draft`'s result on the blocks' tokens, [A, B]. `gradient` is the head's to fill."""
    if drafter.candidate_selector is None:
        losses, correct = frozen_head.score(hidden, labels[:, 1:], gradient)
        return Scores(losses, None, correct)
    candidates = labels.new_empty(*hidden.shape[:2], drafter.config.selector_top_k)
    losses, _ = frozen_head.score(hidden, labels[:, 1:], gradient, candidates)
    selected = select(drafter.candidate_selector, frozen_head, hidden, labels, candidates)
    return Scores(losses, *selected)


def select(
    selector: CandidateSelector,
    frozen_head: FrozenHead,
    hidden: Tensor,
    labels: Tensor,
    candidates: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the selector's cross-entropy over candidates [A, B-1, C], and whether it is right.

    It is given the true token before each slot. A label that is no candidate replaces the weakest
    one for the loss, but is never right, since decoding could not draft it.
    """
    states, offered = hidden.flatten(0, 1), candidates.flatten(0, 1)
    previous, wanted = labels[:, :-1].reshape(-1, 1), labels[:, 1:].reshape(-1, 1)
    found = (offered == wanted).any(1, keepdim=True)
    offered = torch.cat([offered[:, :-1], torch.where(found, offered[:, -1:], wanted)], 1)
    place = (offered == wanted).int().argmax(1)
    # The head kept no logits, so these few are computed again, where autograd sees them.
    rows = embedding(offered, frozen_head.head.detach())
    logits = states.to(rows.dtype)[:, None] @ rows.mT
    scores = (logits + selector(states, previous, offered))[:, 0]
    losses = cross_entropy(scores, place, reduction="none")
    correct = found[:, 0] & (scores.argmax(1) == place)
    return losses.view(hidden.shape[:2]), correct.view(hidden.shape[:2])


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
    scores = score(drafter, frozen_head, hidden, batch.labels, gradient)
    weights = weighting(scores.head_losses, scored)
    outputs, upstream = [hidden], [gradient.mul_(weights[..., None])]
    if scores.selector_losses is not None:
        outputs.append(scores.selector_losses)
        upstream.append(weights)
    torch.autograd.backward(outputs, upstream)
    loss, correct = (scores.losses * weights).sum(), (scores.correct & scored).sum()
    return torch.stack([loss, weights.sum(), correct, scored.sum()])


def accumulate(
    drafter: Drafter, frozen_head: FrozenHead, batch: Batch, taps: Tensor, weighting: Weighting
) -> Sums:
    """Like `backpropagate`, but wait for the device and return the batch's `Sums`."""
    sums = Sums(*backpropagate(drafter, frozen_head, batch, taps, weighting).tolist())
    return replace(sums, tokens=batch.tokens, cursor=batch.cursor)
