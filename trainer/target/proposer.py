"""Drafting one block after another for one prompt."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention

from trainer.devices import precision
from trainer.lm_head import FrozenHead
from trainer.model import Drafter


class Proposer:
    """Drafts blocks, and caches the drafter's keys and values for the context so far."""

    def __init__(self, drafter: Drafter, frozen_head: FrozenHead) -> None:
        self._drafter, self._frozen_head = drafter, frozen_head
        self._contexts: list[tuple[Tensor, Tensor]] = []
        self._length = 0

    def states(self, taps: Tensor, anchor: int, size: int) -> Tensor:
        """Take the taps of the new tokens, [T, K*H]. Returns the head's input, [size, H]."""
        start, self._length = self._length, self._length + len(taps)
        earlier, self._contexts = iter(self._contexts), []

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            """Called once by each layer, in order. One block sees everything, so it has no mask."""
            if past := next(earlier, None):
                key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
            self._contexts.append((key[:, :, : self._length], value[:, :, : self._length]))
            return scaled_dot_product_attention(query, key, value, enable_gqa=True)

        ids = [anchor, *[self._drafter.config.mask_token_id] * (size - 1)]
        slots = embedding(torch.tensor(ids, device=taps.device), self._frozen_head.embedding)
        positions = torch.arange(start, self._length + size, device=taps.device)
        with precision(taps):
            hidden: Tensor = self._drafter(taps, slots, positions, attend)
        return hidden

    def propose(self, taps: Tensor, anchor: int, size: int) -> Tensor:
        """Return the anchor followed by its drafts, [size]."""
        head = self._frozen_head.head
        drafts = linear(self.states(taps, anchor, size)[1:].to(head.dtype), head).argmax(-1)
        return torch.cat([drafts.new_tensor([anchor]), drafts])
