"""Qwen3-8B's shape with no weights behind it, and a small model of the same family."""

from typing import Any

import torch
import transformers

from trainer.config.settings import Settings
from trainer.data.tokenization import Document
from trainer.model import Drafter, DrafterConfig
from trainer.target.drafter_config import default_layer_ids, with_method, with_window

QWEN3_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 40960,
}
SMALL = QWEN3_8B | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 512,
}


def target(sizes: dict[str, Any] = QWEN3_8B, dtype: torch.dtype = torch.bfloat16) -> Any:
    """On the CPU, as loading leaves it. Its pages are never touched, so they cost no memory."""
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            transformers.Qwen3Config(**sizes), dtype=dtype, attn_implementation="sdpa"
        )
    return model.to_empty(device="cpu").eval().requires_grad_(False)


class _UntouchedDrafter(Drafter):
    def _initialize(self, generator: torch.Generator) -> None:
        """Drawing a billion weights would take seconds, and 4 GB."""


def drafter(settings: Settings, sizes: dict[str, Any] = QWEN3_8B) -> Drafter:
    depth = sizes["num_hidden_layers"]
    config = DrafterConfig(
        **sizes | {"num_hidden_layers": settings.drafter_layers},
        rope_theta=1e6,
        num_target_layers=depth,
        target_layer_ids=default_layer_ids(depth, settings.drafter_layers),
        block_size=settings.block_size,
        mask_token_id=settings.mask_token_id or 0,
    )
    config = with_window(with_method(config, settings.method), settings.sliding_window)
    return _UntouchedDrafter(config, torch.Generator())


def documents(shortest: int, longest: int, count: int = 512) -> list[Document]:
    """Their lengths are evenly spread, and the last four fifths of each are supervised."""
    draws = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=draws).tolist()
    return [Document(torch.ones(n, dtype=torch.int32), torch.arange(n) >= n // 5) for n in lengths]
