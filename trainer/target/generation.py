"""Batched decoding with the target alone."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from trainer.target.kv_cache import Cache
from trainer.target.sampling import Sampler

# Removing rows copies the cache, so it waits until this fraction of them has finished.
_IDLE_SHARE = 1 / 8


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    max_new_tokens: int,
    samplers: Sequence[Sampler] = (),
) -> list[list[int]]:
    """Return each prompt's continuation, up to and including its first stop token.

    `samplers` has one for each prompt. Without them, decoding is greedy.
    `model.generate` would apply the model's own penalties and sampling, and would keep computing
    finished rows until the longest one ends.
    """
    device, width = model.device, max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + list(p) for p in prompts], device=device)
    lengths = torch.tensor([len(p) for p in prompts], device=device)
    positions = torch.arange(width, device=device) - (width - lengths[:, None])
    visible = positions >= 0
    cache = Cache(model.model)
    continuations: list[list[int]] = [[] for _ in prompts]
    rows = list(continuations)
    samplers = samplers if any(sampler.temperature for sampler in samplers) else ()
    for position in range(max_new_tokens):
        hidden = cache.extend(ids, attention_mask=visible, position_ids=positions.clamp(min=0))
        logits = model.lm_head(hidden[:, -1:])
        sampled = [sampler.choose(logits[i], position) for i, sampler in enumerate(samplers)]
        ids = torch.stack(sampled) if sampled else logits.argmax(-1)
        for row, token in zip(rows, ids[:, 0].tolist(), strict=True):
            if not row or row[-1] not in stop_ids:
                row.append(token)
        live = [index for index, row in enumerate(rows) if row[-1] not in stop_ids]
        if not live:
            break
        positions = positions[:, -1:] + 1
        visible = torch.cat([visible, torch.ones_like(visible[:, :1])], dim=1)
        if len(rows) - len(live) >= _IDLE_SHARE * len(rows):
            kept = torch.tensor(live, device=device)
            cache.keep_rows(kept)
            ids, positions, visible = ids[kept], positions[kept], visible[kept]
            rows = [rows[index] for index in live]
            samplers = samplers and [samplers[index] for index in live]
    return continuations
