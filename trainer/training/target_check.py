"""The self-check's trials of the target: one layer of each kind, with a tuning and without."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from trainer.data.packing import Batch
from trainer.devices import copy_to
from trainer.target.family import layers_of_each_kind, with_one_layer
from trainer.target.hidden_states import Taps
from trainer.tuned import target
from trainer.tuned.parts import Tuning
from trainer.utils.seeds import generator

Results = Iterator[tuple[str, Tensor, Tensor]]
"""The name of a result, its tuned value, and its reference."""

_COMPARING = "packed_beside_eager"
_QUERIES_AT_ONCE = 256
# Scores of this spread reach a softcap. Scores of 1 spread the attention over a whole window.
_LARGE_SCORES = 16


@torch.no_grad()
def attention_results(model: Any, last_tap: int, tokens: int, device: torch.device) -> Results:
    """Flash attention against the family's own eager attention, on a document that fills a batch.

    Both get the layer's real options, and the eager one gets transformers' mask. So a window, sink,
    softcap or scale that flash attention lacks shows here, where no other work can hide it.
    """
    positions = torch.arange(tokens, device=device)[None]
    for index in layers_of_each_kind(model, last_tap):
        trunk = copy_to(with_one_layer(model, index).model, device, share=True)
        trunk.config._attn_implementation = _COMPARING
        pairs: list[tuple[Tensor, Tensor]] = []
        trunk(torch.zeros_like(positions), position_ids=positions, use_cache=False, compared=pairs)
        for ours, exact in pairs:
            worst = ((ours - exact).norm(dim=1) / exact.norm(dim=1)).topk(1).indices
            yield f"the attention of layer {index}", ours[worst], exact[worst]


def _compare_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    *,
    compared: list[tuple[Tensor, Tensor]],
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes the place of a layer's attention, and tries both on random inputs of its shapes."""
    draws, tokens = generator(0, "attention"), query.shape[2]
    query, key, value = (torch.randn(x.shape, generator=draws).to(x) for x in (query, key, value))
    query[:, :, 1::3] *= _LARGE_SCORES
    documents = target.locate_documents([tokens], query.device)
    ours, _ = target.attention_interface(
        module, query, key, value, None, packed_documents=documents, **options
    )
    eager = sys.modules[type(module).__module__].eager_attention_forward
    strips = zip(*(torch.split(x, _QUERIES_AT_ONCE, 2) for x in (query, mask)), strict=True)
    exact = [
        eager(module, q.float(), key.float(), value.float(), m, **options)[0] for q, m in strips
    ]
    compared.append((ours[0].flatten(1).float(), torch.cat(exact, dim=1)[0].flatten(1)))
    return ours, None


def layer_results(
    model: Any, last_tap: int, batch: Batch, device: torch.device, tuning: Tuning
) -> Results:
    """The real tokens as three documents, which a CUDA graph too will replay."""
    tokens = len(batch.ids)
    batch = replace(batch, positions=torch.arange(tokens) % -(-tokens // 3), tokens=tokens)
    for index in layers_of_each_kind(model, last_tap):
        alone = with_one_layer(model, index)
        ours, exact = (Taps(alone, [index], device, x)(batch).float() for x in (tuning, Tuning()))
        # Each token counts alike: a few of them have activations that would hide all the rest.
        scale = exact.norm(dim=1, keepdim=True).clamp(min=1e-9)
        ours, exact = ours / scale, exact / scale
        if target.has_experts(model.model.layers[index]):
            # Rounding alone sends some tokens to another expert.
            closest = (ours - exact).norm(dim=1).argsort()[: -(-3 * tokens // 4)]
            ours, exact = ours[closest], exact[closest]
        yield "the hidden states", ours, exact


transformers.AttentionInterface.register(_COMPARING, _compare_attention)
AttentionMaskInterface.register(_COMPARING, eager_mask)
