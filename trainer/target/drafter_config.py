"""Deriving the drafter's architecture from the target and the settings."""

import math
from dataclasses import replace
from typing import Any

from trainer.config.settings import Settings
from trainer.model import DrafterConfig
from trainer.target.family import rope_parameters
from trainer.target.loading import Target
from trainer.utils.errors import InputError


def drafter_config(target: Target, settings: Settings) -> DrafterConfig:
    # Built field by field: a copied config would bring the target's RoPE scaling, and more.
    config = target.config
    depth, heads = config.num_hidden_layers, config.num_attention_heads
    stated = vars(config)  # As attributes, sizes that some layers override cannot be read.
    layer_ids = settings.target_layer_ids or default_layer_ids(depth, settings.drafter_layers)
    if layer_ids[-1] >= depth - 1:
        raise InputError(
            f"layer {layer_ids[-1]} of {target.name} cannot be a drafter's input",
            f"choose --target-layer-ids from 0 to {depth - 2}; "
            "servers see the last layer only after the final norm",
        )
    plain = DrafterConfig(
        hidden_size=config.hidden_size,
        intermediate_size=settings.drafter_mlp_width or _mlp_width(config),
        num_hidden_layers=settings.drafter_layers,
        num_attention_heads=heads,
        num_key_value_heads=stated.get("num_key_value_heads") or heads,
        head_dim=stated.get("head_dim") or config.hidden_size // heads,
        vocab_size=config.vocab_size,
        rms_norm_eps=getattr(config, "rms_norm_eps", 1e-6),
        rope_theta=float(rope_parameters(config).get("rope_theta", 10_000)),
        max_position_embeddings=config.max_position_embeddings,
        num_target_layers=depth,
        target_layer_ids=layer_ids,
        block_size=settings.block_size,
        mask_token_id=_mask_token(target, settings.mask_token_id),
    )
    return with_window(with_method(plain, settings.method), settings.sliding_window)


def require_fit(config: DrafterConfig, target: Target, source: str) -> None:
    """Refuse a trained drafter that was made for another target."""
    depth, rows = target.config.num_hidden_layers, target.config.vocab_size
    sizes = {
        "width": (config.hidden_size, target.config.hidden_size),
        "vocabulary": (config.vocab_size, rows),
        "depth": (config.num_target_layers or depth, depth),
    }
    if wrong := [f"{name} {a}, not {b}" for name, (a, b) in sizes.items() if a != b]:
        reason = f"its target has {'; '.join(wrong)}"
    elif not all(0 <= i < depth - 1 for i in config.target_layer_ids):
        reason = f"it reads layers {list(config.target_layer_ids)}, outside 0 to {depth - 2}"
    elif config.mask_token_id >= rows:
        reason = f"its mask token {config.mask_token_id} is outside the {rows} tokens"
    else:
        return
    raise InputError(
        f"{source} was not made for {target.name}: {reason}",
        "pass the --target that its README.md names",
    )


def with_method(config: DrafterConfig, method: str | None) -> DrafterConfig:
    """Give a drafter DFlash2's published sizes, if that is the method."""
    if method != "dflash2":
        return config
    width = config.hidden_size
    return replace(
        config,
        conv_kernel_size=2,
        conv_group_size=math.gcd(16, width),
        selector_rank=256,
        # llama.cpp needs a width of C(C + 1) for C candidates, which only toy targets lack.
        selector_top_k=min(16, (math.isqrt(4 * width + 1) - 1) // 2, config.vocab_size),
    )


def with_window(config: DrafterConfig, window: int | None) -> DrafterConfig:
    """Give every layer the window, if there is one."""
    if window is None:
        return config
    if window < config.block_size:
        raise InputError(
            f"a sliding window of {window} is shorter than a block of {config.block_size}",
            f"set --sliding-window to {config.block_size} or more, such as 2048",
        )
    layers = tuple(range(config.num_hidden_layers))
    return replace(config, sliding_window=window, sliding_layers=layers)


def _mlp_width(config: Any) -> int:
    """Some mixtures of experts have no dense MLP. Qwen3-8B's is three times its width."""
    stated: int = getattr(config, "intermediate_size", None) or 0
    usual: int = 3 * config.hidden_size
    # Without a size of their own, as in gpt-oss, the stated one is that of one expert.
    if hasattr(config, "num_local_experts") and not hasattr(config, "moe_intermediate_size"):
        return max(stated, usual)
    return stated or usual


def default_layer_ids(target_depth: int, drafter_depth: int) -> tuple[int, ...]:
    if drafter_depth == 1:
        ids = [target_depth // 2]
    else:
        span = target_depth - 4
        ids = [round(1 + j * span / (drafter_depth - 1)) for j in range(drafter_depth)]
    # For a shallow target, the formula gives repeated ids and ids out of range.
    return tuple(sorted({min(max(i, 0), target_depth - 2) for i in ids}))


def _mask_token(target: Target, chosen: int | None) -> int:
    tokenizer, rows = target.tokenizer, target.config.vocab_size
    taken = {*target.stop_ids, tokenizer.pad_token_id, target.config.pad_token_id}
    taken |= {tokenizer.bos_token_id, tokenizer.unk_token_id}
    advice = "set --mask-token-id to an embedding row that text never uses"
    if chosen is not None:
        if chosen >= rows:
            raise InputError(f"mask token {chosen} is outside the target's {rows} tokens", advice)
        if chosen in taken:
            raise InputError(f"mask token {chosen} is the pad, BOS, EOS or unknown token", advice)
        return chosen
    spare = range(len(tokenizer), rows)
    reserved: list[int] = [
        token_id
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and token.content not in str(tokenizer.chat_template)
    ]
    for token_id in (*spare, *reserved):
        if token_id not in taken:
            return token_id
    raise InputError(f"{target.name} has no spare or reserved token to serve as the mask", advice)
