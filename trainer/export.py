"""Writing the drafter as vLLM, SGLang and dflash load it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trainer.errors import TrainerError
from trainer.files import replacing
from trainer.model import Drafter, DrafterConfig


def export(drafter: Drafter, folder: Path, step: int) -> None:
    weights = {name: w.to("cpu", torch.bfloat16) for name, w in drafter.state_dict().items()}
    try:
        folder.mkdir(exist_ok=True)
        with replacing(folder / "config.json") as scratch:
            scratch.write_text(json.dumps(served_config(drafter.config), indent=2) + "\n")
        with replacing(folder / "model.safetensors") as scratch:
            save_file(weights, scratch, metadata={"format": "pt", "step": str(step)})
            # safetensors ignores the umask, and a server often runs as another user.
            shutil.copymode(folder / "config.json", scratch)
    except (OSError, SafetensorError) as error:
        raise TrainerError(
            f"cannot write {folder}: {error}",
            "check the disk; the same command writes it from the last checkpoint",
        ) from error


def is_exported(folder: Path, step: int) -> bool:
    try:
        with safe_open(folder / "model.safetensors", "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        return False
    return metadata.get("step") == str(step) and (folder / "config.json").exists()


def served_config(config: DrafterConfig) -> dict[str, Any]:
    """Loaders differ in where they look for the block size and RoPE's base, so both stand twice."""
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
