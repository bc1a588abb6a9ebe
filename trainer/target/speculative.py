"""Speculative decoding of one prompt: draft a block, verify it, keep what was right.

The drafts are the drafter's likeliest tokens at any temperature, as in vLLM and llama.cpp. A draft
is right if it is the token that the target itself chooses there. When the target samples from P,
that accepts draft x with probability P(x), and otherwise gives a sample of P without x. This is
speculative sampling's rule for such drafts, and it keeps the target's distribution.
"""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from trainer.lm_head import FrozenHead
from trainer.model import Drafter
from trainer.target.hidden_states import Recorder
from trainer.target.kv_cache import Cache
from trainer.target.proposer import Proposer
from trainer.target.sampling import Sampler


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
    sampler: Sampler | None = None,
) -> Decoded:
    choose = (sampler or Sampler()).choose
    block_size, gains = drafter.config.block_size, []
    proposer, cache = Proposer(drafter, FrozenHead.of(model)), Cache(model.model)
    with closing(Recorder(model.model.layers, drafter.config.target_layer_ids)) as recorder:
        hidden = cache.extend(torch.tensor([prompt], device=model.device))
        tokens, taps = choose(model.lm_head(hidden[0, -1:]), 0).tolist(), recorder.take()
        cache.enable_rewind(block_size)
        while len(tokens) < max_new_tokens and tokens[-1] not in stop_ids:
            room = max_new_tokens - len(tokens)
            block = proposer.propose(taps, tokens[-1], min(block_size, room + 1))
            own = choose(model.lm_head(cache.extend(block[None])[0]), len(tokens))
            accepted = int((block[1:] == own[:-1]).cumprod(0).sum())
            gained = own[: min(accepted + 1, room)].tolist()
            stop = next((n for n, token in enumerate(gained, 1) if token in stop_ids), None)
            tokens += gained[:stop]
            gains.append(len(gained[:stop]))
            cache.rewind(len(block) - gains[-1])
            taps = recorder.take()[: gains[-1]]
    return Decoded(tokens, gains)
