"""Variable-length flash attention over packed documents, and compiled layers, for the target.

Shapes: S tokens in a batch, head size d. Padding counts as one more document.
"""

import itertools
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trainer.devices import upload
from trainer.tuned.parts import Part, Tuning

# transformers takes a name with "flash" in it for one of its own kernels.
_IMPLEMENTATION = "packed_documents"

Documents = tuple[Tensor, Tensor]
"""The edges of the documents, [S + 1] with empty ones at the end; and on the CPU, their count and
the longest one's length. So compiled code sees the same shapes for every batch."""


def locate_documents(lengths: list[int], device: torch.device) -> Documents:
    edges = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    padded = pad(edges, (0, sum(lengths) - len(lengths)), value=sum(lengths))
    return upload(padded, device), torch.tensor([len(lengths), max(lengths)])


def tune(trunk: Any, tuning: Tuning) -> None:
    """Change a private copy of the target. Each call of it must then pass `packed_documents`."""
    trunk.config._attn_implementation = _IMPLEMENTATION
    if Part.TARGET_LAYERS in tuning:
        for layer in filter(has_fixed_shapes, trunk.layers):
            # All layers of a kind share one graph, in which their weights are inputs.
            layer.forward = partial(tuning.compile(type(layer).forward), layer)


def has_fixed_shapes(layer: Any) -> bool:
    """Recurrent layers take a document at a time, and experts the tokens routed to them."""
    return hasattr(layer, "self_attn") and not has_experts(layer)


def has_experts(layer: Any) -> bool:
    return any(name.endswith("experts") for name, _ in layer.named_modules())


def attend_each_document(
    query: Tensor, key: Tensor, value: Tensor, edges: list[int], scale: float, window: int
) -> Tensor:
    """What `packed_attention` computes, in plain SDPA."""
    mixed = []
    for start, end in itertools.pairwise(edges):
        mask = _sees(end - start, window, query.device)
        q, k, v = (x[start:end].transpose(0, 1) for x in (query, key, value))
        output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        mixed.append(output.transpose(0, 1))
    return torch.cat(mixed).contiguous()


def _log_sums(query: Tensor, key: Tensor, edges: list[int], scale: float, window: int) -> Tensor:
    """The logarithm of each softmax's divisor, [heads, S], which flash attention also returns."""
    key, sums = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1), []
    for start, end in itertools.pairwise(edges):
        scores = scale * torch.einsum(
            "qhd,khd->hqk", query[start:end].float(), key[start:end].float()
        )
        sums.append(scores.where(_sees(end - start, window, query.device), -torch.inf).logsumexp(2))
    return torch.cat(sums, dim=1)


def _sees(length: int, window: int, device: torch.device) -> Tensor:
    earlier = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return earlier.triu(1 - window) if window else earlier


@torch.library.custom_op("dflash_trainer::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Tensor,
    sizes: Tensor,
    scale: float,
    window: int,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention within each document, on [S, heads, d]. A `window` of 0 is unlimited.

    `sinks`, [heads], gives each softmax one more score, whose key has no value.
    """
    count, longest = sizes.tolist()
    edges = edges[: count + 1]
    if not query.is_cuda:
        output = attend_each_document(query, key, value, edges.tolist(), scale, window)
        if sinks is None:
            return output
        return _with_sinks(output, _log_sums(query, key, edges.tolist(), scale, window), sinks)
    # `varlen_attn` wraps this operator, but asks for grouped heads in another way in each release.
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *(query, key, value, edges, edges, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1,
        window_size_right=0,
    )
    return (output if sinks is None else _with_sinks(output, log_sums, sinks)).contiguous()


def _with_sinks(output: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """A sink adds exp(sink) to the softmax's divisor, and so only scales the output down."""
    return output.mul_((log_sums.T - sinks).sigmoid()[..., None])


@packed_attention.register_fake
def _output_shape(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def attention_interface(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    packed_documents: Documents,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers gives [1, heads, S, d], wants [1, S, heads, d], and builds no mask for us."""
    if softcap:
        raise NotImplementedError("torch's flash attention cannot cap this target's scores")
    inputs = [x[0].transpose(0, 1).contiguous() for x in (query, key, value)]
    options = scaling, sliding_window or 0, s_aux
    return packed_attention(*inputs, *packed_documents, *options)[None], None


transformers.AttentionInterface.register(_IMPLEMENTATION, attention_interface)
