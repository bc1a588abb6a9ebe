"""Writing and reading the Hugging Face config.json of an exported drafter."""

from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from trainer.checkpoint import layouts, pretrained
from trainer.model import DFLASH2_SIZES, Drafter, DrafterConfig

_ARCHITECTURES = {"dflash": ["DFlashDraftModel"], "dflash2": ["DFlash2DraftModel"]}
_FULL, _SLIDING = "full_attention", "sliding_attention"
# A plain drafter has each of these fields at its default.
_DEFAULTS = {f.name: f.default for f in fields(DrafterConfig) if f.default is not MISSING}
# A `num_target_layers` of 0 means that the config does not say.
_MINIMUMS = {"block_size": 2, "mask_token_id": 0, "num_target_layers": 0}


def served_config(config: DrafterConfig) -> dict[str, Any]:
    """Build config.json. It spells out every value for which servers have different defaults."""
    served: dict[str, Any] = basic_config(config) | {
        "is_causal": config.is_causal,
        "use_sliding_window": bool(config.sliding_layers),
        "sliding_window": config.sliding_window,
        "input_embedding_scale": 1,
    }
    if config.sliding_layers or config.is_causal:
        # Older releases of vLLM read only this key.
        served["dflash_config"]["causal"] = config.is_causal
    if config.rope_scaling:
        served["rope_parameters"] |= config.rope_scaling
        served["rope_scaling"] = config.rope_scaling  # transformers 4 reads only this key.
    if config.method == "dflash2":
        served["dflash_config"] |= {name: getattr(config, name) for name in DFLASH2_SIZES}
    return served


def basic_config(config: DrafterConfig) -> dict[str, Any]:
    """The keys that release 0.2.0 wrote. Loaders differ, so block size and RoPE base come twice."""
    shape = {name: value for name, value in asdict(config).items() if name not in _DEFAULTS}
    return {
        "architectures": _ARCHITECTURES[config.method],
        "model_type": "qwen3",
        "dflash_config": {
            "mask_token_id": shape.pop("mask_token_id"),
            "target_layer_ids": list(shape.pop("target_layer_ids")),
            "block_size": config.block_size,
        },
        **shape,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        "layer_types": [_SLIDING if layer.window else _FULL for layer in config.limits],
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def recorded_config(config: DrafterConfig) -> dict[str, Any]:
    """The config as a checkpoint stores it. Defaults are left out, since it identifies the run."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(config).items()
        if value != _DEFAULTS.get(name, MISSING)
    }


def config_from(values: dict[str, Any]) -> DrafterConfig:
    """Read the config from its fields' names, as `recorded_config` gives them."""
    known = {spec.name: (_DEFAULTS | values)[spec.name] for spec in fields(DrafterConfig)}
    for name in ("target_layer_ids", "sliding_layers"):
        known[name] = tuple(known[name])
    return DrafterConfig(**known)


def read_served_config(stored: Any) -> DrafterConfig:
    """Read a config.json of any layout. Raises ValueError, KeyError or TypeError."""
    if not isinstance(stored, dict):
        raise TypeError("config.json is not a JSON object")
    named = None if layouts.is_speculators(stored) else stored.get("architectures")
    if named and named not in _ARCHITECTURES.values():
        raise ValueError(f"its architectures is {named}, which is neither DFlash nor DFlash2")
    values = layouts.flattened(stored)
    _check_numbers(values)
    config = config_from(values | _attention_fields(values))
    if named not in (None, expected := _ARCHITECTURES[config.method]):
        raise ValueError(f"its architectures is {named}, but its other keys describe {expected}")
    return config


def load_config(source: str | Path) -> DrafterConfig:
    folder = pretrained.locate(source, weights=False)
    with pretrained.reading(source):
        return read_served_config(pretrained.stored_config(folder))


def load_drafter(folder: str | Path) -> Drafter:
    """Load an export, a finished run's drafter, or a published one from a folder or a Hub name."""
    config, found = load_config(folder), pretrained.locate(folder)
    with pretrained.reading(folder):
        return Drafter(config, pretrained.stored_weights(found))


def _check_numbers(values: dict[str, Any]) -> None:
    if not (ids := values["target_layer_ids"]) or not all(isinstance(i, int) for i in ids):
        raise ValueError(f"its target_layer_ids is {ids!r}, not a list of layer ids")
    for spec in fields(DrafterConfig):
        if spec.type in (int, float) and spec.name not in _DEFAULTS:
            value, least = values[spec.name], _MINIMUMS.get(spec.name, spec.type is int)
            if not isinstance(value, int | spec.type) or value < least:
                raise ValueError(f"its {spec.name} is {value!r}, not a number of {least:d} or more")


def _attention_fields(values: dict[str, Any]) -> dict[str, Any]:
    depth = values["num_hidden_layers"]
    kinds = values.get("layer_types") or [_FULL] * depth
    if len(kinds) != depth or set(kinds) - {_FULL, _SLIDING}:
        raise ValueError(f"its layer_types must list {_FULL} or {_SLIDING} for {depth} layers")
    sliding = tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)
    if sliding and not (values.get("use_sliding_window") and values.get("sliding_window")):
        raise ValueError("its sliding layers need use_sliding_window: true and a sliding_window")
    causal = values.get("causal") if values.get("is_causal") is None else values["is_causal"]
    if not isinstance(causal, bool | None):
        raise ValueError(f"its is_causal is {causal!r}, but it must be true or false")
    # Without the key, dflash, vLLM and SGLang make the sliding layers causal, and no others.
    if causal is None and len(set(kinds)) == 1:
        causal = bool(sliding)
    window = values["sliding_window"] if sliding else None
    return {"sliding_layers": sliding, "sliding_window": window, "is_causal": causal}
