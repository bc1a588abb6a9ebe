"""Writing and reading the Hugging Face config.json of an exported drafter."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from trainer.model import Drafter, DrafterConfig
from trainer.utils.errors import InputError
from trainer.utils.text_io import as_text, open_bytes

# Keys that other trainers may set, each with the only value that this model implements.
_SUPPORTED = {
    "architectures": ["DFlashDraftModel"],
    "hidden_act": "silu",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": None,
    "rope_type": "default",
    "partial_rotary_factor": 1,
}


def served_config(config: DrafterConfig) -> dict[str, Any]:
    """Build config.json. Loaders differ, so the block size and RoPE base each appear twice."""
    shape = asdict(config)
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": {
            "mask_token_id": shape.pop("mask_token_id"),
            "target_layer_ids": list(shape.pop("target_layer_ids")),
            "block_size": config.block_size,
        },
        **shape,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        "layer_types": ["full_attention"] * config.num_hidden_layers,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


def config_from(values: dict[str, Any]) -> DrafterConfig:
    known = {spec.name: values[spec.name] for spec in fields(DrafterConfig)}
    known["target_layer_ids"] = tuple(known["target_layer_ids"])
    return DrafterConfig(**known)


def load_drafter(folder: Path) -> Drafter:
    """Load an export. `folder` may also be the output folder of a finished run."""
    if (folder / "drafter").is_dir():
        folder /= "drafter"
    advice = "--drafter takes a folder that train or export wrote"
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds no config.json", advice)
    try:
        with open_bytes(folder / "config.json") as file:
            values = _flattened(json.load(as_text(file, folder / "config.json")))
        return Drafter(config_from(values), load_file(folder / "model.safetensors"))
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
    if set(values.get("layer_types") or ()) - {"full_attention"}:
        raise ValueError("it has sliding-window layers, which are not supported")
    return values
