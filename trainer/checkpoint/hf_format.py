"""Writing and reading the Hugging Face config.json of an exported drafter."""

import json
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from trainer.model import DFLASH2_SIZES, Drafter, DrafterConfig
from trainer.utils.errors import InputError
from trainer.utils.text_io import as_text, open_bytes

_ARCHITECTURES = {"dflash": ["DFlashDraftModel"], "dflash2": ["DFlash2DraftModel"]}
_FULL, _SLIDING = "full_attention", "sliding_attention"
# A plain drafter has each of these fields at its default.
_DEFAULTS = {f.name: f.default for f in fields(DrafterConfig) if f.default is not MISSING}

# Keys that other trainers may set, each with the only value that this model implements.
_SUPPORTED = {
    "hidden_act": "silu",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": None,
    "rope_type": "default",
    "partial_rotary_factor": 1,
}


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
    """The reverse of `served_config`. Raises ValueError, KeyError or TypeError."""
    values = _flattened(stored)
    config = config_from(values | _attention_fields(values))
    expected = _ARCHITECTURES[config.method]
    if (named := values.get("architectures", expected)) != expected:
        raise ValueError(f"its architectures is {named}, but its other keys describe {expected}")
    return config


def load_drafter(folder: Path) -> Drafter:
    """Load an export. `folder` may also be the output folder of a finished run."""
    if (folder / "drafter").is_dir():
        folder /= "drafter"
    advice = "--drafter takes a folder that train or export wrote"
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds no config.json", advice)
    try:
        with open_bytes(folder / "config.json") as file:
            config = read_served_config(json.load(as_text(file, folder / "config.json")))
        return Drafter(config, load_file(folder / "model.safetensors"))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        reason = f"config.json lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot load the drafter in {folder}: {reason}", advice) from error


def _flattened(stored: Any) -> dict[str, Any]:
    values = {**stored}
    for nested in ("rope_scaling", "rope_parameters", "dflash_config"):
        values |= values.get(nested) or {}
    for key, supported in _SUPPORTED.items():
        if values.get(key, supported) != supported:
            raise ValueError(f"its {key} is {values[key]}, but it must be {supported}")
    return values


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
