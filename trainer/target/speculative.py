"""Greedy speculative decoding of one prompt: draft a block, verify it, keep what was right."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention

from trainer.devices import precision
from trainer.lm_head import FrozenHead
from trainer.model import Drafter
from trainer.target.hidden_states import Recorder
from trainer.target.kv_cache import Cache


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    gains: list[int]
    """The number of tokens that each verification added, including the target's own."""


@torch.no_grad()
def speculate(
    model: Any,
    drafter: Drafter,
    prompt: Sequence[int],
    stop_ids: Collection[int],
    max_new_tokens: int,
) -> Decoded:
    block_size, gains = drafter.config.block_size, []
    proposer, cache = Proposer(drafter, FrozenHead.of(model)), Cache(model.model)
    with closing(Recorder(model.model.layers, drafter.config.target_layer_ids)) as recorder:
        hidden = cache.extend(torch.tensor([prompt], device=model.device))
        tokens, taps = [int(model.lm_head(hidden[0, -1]).argmax())], recorder.take()
        cache.enable_rewind(block_size)
        while len(tokens) < max_new_tokens and tokens[-1] not in stop_ids:
            room = max_new_tokens - len(tokens)
            block = proposer.propose(taps, tokens[-1], min(block_size, room + 1))
            own = model.lm_head(cache.extend(block[None])[0]).argmax(-1)
            accepted = int((block[1:] == own[:-1]).cumprod(0).sum())
            gained = own[: min(accepted + 1, room)].tolist()
            stop = next((n for n, token in enumerate(gained, 1) if token in stop_ids), None)
            tokens += gained[:stop]
            gains.append(len(gained[:stop]))
            cache.rewind(len(block) - gains[-1])
            taps = recorder.take()[: gains[-1]]
    return Decoded(tokens, gains)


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
