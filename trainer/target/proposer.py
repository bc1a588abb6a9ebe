"""Drafting one block after another for one prompt."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention

from trainer.attention import NO_LIMITS, Layout, Limits
from trainer.devices import precision
from trainer.lm_head import FrozenHead
from trainer.model import CandidateSelector, Drafter


class Proposer:
    """Drafts blocks, and caches the drafter's keys and values for the context so far."""

    def __init__(self, drafter: Drafter, frozen_head: FrozenHead) -> None:
        self._drafter, self._frozen_head = drafter, frozen_head
        self._contexts: dict[int, tuple[Tensor, Tensor]] = {}
        self._length = 0

    def states(self, taps: Tensor, anchor: int, size: int) -> Tensor:
        """Take the taps of the new tokens, [T, K*H]. Returns the head's input, [size, H]."""
        start, self._length = self._length, self._length + len(taps)
        attend = [partial(self._attend, *layer) for layer in enumerate(self._drafter.config.limits)]
        ids = [anchor, *[self._drafter.config.mask_token_id] * (size - 1)]
        slots = embedding(torch.tensor(ids, device=taps.device), self._frozen_head.embedding)
        positions = torch.arange(start, self._length + size, device=taps.device)
        with precision(taps):
            hidden: Tensor = self._drafter(taps, slots, positions, attend)
        return hidden

    def propose(self, taps: Tensor, anchor: int, size: int) -> Tensor:
        """Return the anchor followed by its drafts, [size]."""
        head, hidden = self._frozen_head.head, self.states(taps, anchor, size)[1:]
        logits = linear(hidden.to(head.dtype), head)
        if selector := self._drafter.candidate_selector:
            best = logits.topk(self._drafter.config.selector_top_k)
            drafts = _greedy_path(selector, hidden, anchor, best.indices, best.values)
        else:
            drafts = logits.argmax(-1)
        return torch.cat([drafts.new_tensor([anchor]), drafts])

    def _attend(
        self, layer: int, limits: Limits, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        if past := self._contexts.get(layer):
            key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
        size, mask = query.shape[2], None
        length = key.shape[2] - size
        kept = slice(max(0, length - (limits.window or length)), length)
        self._contexts[layer] = key[:, :, kept], value[:, :, kept]
        if limits != NO_LIMITS:
            anchors = torch.full((1,), length, device=key.device)
            mask = Layout(torch.zeros_like(anchors), anchors, length, size, limits).dense_mask()
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def _greedy_path(
    selector: CandidateSelector, hidden: Tensor, anchor: int, candidates: Tensor, logits: Tensor
) -> Tensor:
    """Of each slot's candidates [slots, C], take the one that best follows the one taken before."""
    # All pairs are scored at once, so that walking along them reads the device only once.
    previous = candidates.roll(1, 0)
    previous[:1] = anchor
    successors = (logits[:, None] + selector(hidden, previous, candidates)).argmax(-1).tolist()
    places = [0]
    for best_after in successors:
        places.append(best_after[places[-1]])
    return candidates.gather(1, candidates.new_tensor(places[1:])[:, None])[:, 0]
