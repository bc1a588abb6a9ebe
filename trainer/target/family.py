"""What a target's config and modules say about it. No code here goes by a family's name."""

import copy
from typing import Any

import transformers
from torch import Tensor, nn

# These kinds of RoPE change their frequencies with the longest document of a batch.
_ADAPTIVE_ROPE = ("dynamic", "longrope")


def plain_attention(config: Any) -> str:
    """The attention code of transformers to run. SDPA has no sinks, and would drop a softcap."""
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    has_softcap = getattr(config, "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not has_softcap else "eager"


def is_hybrid(config: Any) -> bool:
    return "linear_attention" in (getattr(config, "layer_types", None) or ())


def rope_parameters(config: Any) -> dict[str, Any]:
    """Those of the full-attention layers, if each kind of layer has its own."""
    stored: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    return stored.get("full_attention") or stored


def context_length(config: Any) -> int:
    """The length of the longest document. Up to it, no kind of RoPE changes its frequencies."""
    rope = rope_parameters(config)
    if rope.get("rope_type") == "longrope":
        return int(min(rope["original_max_position_embeddings"], config.max_position_embeddings))
    return int(config.max_position_embeddings)


def freeze(model: Any) -> Any:
    """Freeze the weights, and RoPE's frequencies, so that no document depends on its batch."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict):
            module.rope_type = {k: "default" if v in _ADAPTIVE_ROPE else v for k, v in kind.items()}
        elif kind in _ADAPTIVE_ROPE:
            module.rope_type = "default"
    return model.eval().requires_grad_(False)


def layers_of_each_kind(model: Any, last: int) -> list[int]:
    """The ids, up to `last`, of the first layer with each kind of attention and set of modules."""
    types = getattr(model.config, "layer_types", None)
    first: dict[Any, int] = {}
    for index, layer in enumerate(model.model.layers[: last + 1]):
        kind = types and types[index], frozenset(map(type, layer.modules()))
        first.setdefault(kind, index)
    return list(first.values())


def with_one_layer(model: Any, index: int) -> Any:
    """A view of the model in which layer `index` reads the embeddings, and is the last."""
    layers = [_emptied(layer) for layer in model.model.layers[:index]]
    kept = nn.ModuleList([*layers, model.model.layers[index]])
    return replacing(model, model=replacing(model.model, layers=kept))


def replacing(module: Any, **children: nn.Module) -> Any:
    """A view of `module` that has these children in place of its own."""
    view = copy.copy(module)
    view._modules = module._modules | children
    return view


def _emptied(layer: Any) -> Any:
    """It keeps the layer's attributes, by which some families choose its mask."""
    empty = copy.copy(layer)
    empty._modules, empty._parameters, empty.forward = {}, {}, _pass_on
    return empty


def _pass_on(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
