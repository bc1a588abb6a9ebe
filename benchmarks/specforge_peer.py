"""SpecForge's training model, with the shape and the weights of one of our drafters."""

import warnings
from typing import Any

import transformers
from torch import nn

from trainer.checkpoint.hf_format import served_config
from trainer.lm_head import FrozenHead
from trainer.model import Drafter

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "flash_attn is not found")
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel


def peer(drafter: Drafter, frozen_head: FrozenHead, attention: str = "sdpa", **options: Any) -> Any:
    config = transformers.Qwen3Config.from_dict(served_config(drafter.config) | {"dtype": None})
    config._attn_implementation = attention
    model = DFlashDraftModel(config)
    model.load_state_dict(drafter.state_dict())
    rows, width = frozen_head.head.shape
    head = nn.Linear(width, rows, bias=False, device="meta")
    head.weight = nn.Parameter(frozen_head.head, requires_grad=False)
    return OnlineDFlashModel(
        model,
        head,
        nn.Embedding.from_pretrained(frozen_head.embedding),  # type: ignore[no-untyped-call]
        mask_token_id=drafter.config.mask_token_id,
        block_size=drafter.config.block_size,
        attention_backend=attention,
        **options,
    )
