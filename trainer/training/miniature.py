"""A run shrunk for the smoke test: small models, on the devices that are there now.

What decides which code runs is kept: the threads, the dtype, the tuned parts, the kinds of layers,
the block size and the loss.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from trainer.config.settings import Settings
from trainer.devices import (
    Group,
    as_group,
    assign_gpus,
    choose_devices,
    choose_dtype,
    choose_groups,
    group_name,
)
from trainer.distributed.collectives import Ranks
from trainer.model import DrafterConfig
from trainer.target.random_model import VOCABULARY, shrunk
from trainer.training.plan import Plan
from trainer.tuned.parts import GRAPHS

# Only a CPU needs these. The tuned attention has no kernel there, and costs a length's square.
_CPU_TOKENS = 1024
_CPU_SLOTS = 256
_CPU_HEAD_SIZE = 16


def plans(settings: Settings, ranks: Ranks) -> tuple[Plan, Plan]:
    """Return the plan of the real run, whose GPUs may be hidden now, and the one to try."""
    rank_env = ranks.rank_env
    targets = settings.target_devices or ("cuda:0" if torch.version.cuda else "cpu",)
    groups = list(map(as_group, targets))
    drafters = list(map(torch.device, settings.drafter_devices or ())) or [groups[0][0]]
    sides = groups, list(map(as_group, drafters))
    gpus = min(ranks.gather(torch.cuda.device_count() // rank_env.local_size, "counting GPUs"))
    here = replace(
        settings,
        target_devices=_stand_ins(sides[0], gpus),
        drafter_devices=_stand_ins(sides[1], gpus),
    )
    if gpus:
        here = assign_gpus(here, rank_env)
    found = choose_groups(here.target_devices), choose_devices(here.drafter_devices)
    on_gpus = all(device.type == "cuda" for side in sides for device, *_ in side)
    # A GPU that cannot be seen is taken to be Ampere or later.
    assumed = "bfloat16" if on_gpus and not gpus else None
    dtype = choose_dtype(settings.dtype or assumed, [*itertools.chain(*found[0]), *found[1]])
    real = Plan.on(groups, drafters, dtype, settings, rank_env)

    # Two batches for each thread, so that a step adds up gradients within it too.
    threads = max(ranks.gather(max(map(len, sides)), "counting threads")) * rank_env.size
    small = replace(
        real.with_targets(found[0]),
        drafter_devices=found[1],
        batches_per_step=min(real.batches_per_step, 2 * threads),
    )
    if not _uses_a_cpu(small):
        return real, small
    anchors = min(real.shape.anchors, max(1, _CPU_SLOTS // real.shape.block_size))
    shape = replace(real.shape, tokens=min(real.shape.tokens, _CPU_TOKENS), anchors=anchors)
    tuning = real.tuning
    if not gpus:
        tuning = replace(tuning.without(*GRAPHS), backend="aot_eager")
    return real, replace(small, shape=shape, tuning=tuning)


def _stand_ins(groups: list[Group], gpus: int) -> tuple[str, ...]:
    """Put one side's threads on one GPU, since each further GPU would compile everything again."""
    first = next((device.index for device, *_ in groups if device.type == "cuda"), 0)
    gpu = f"cuda:{first % gpus}" if gpus else "cpu"
    return tuple("+".join(gpu if d.type == "cuda" else "cpu" for d in group) for group in groups)


def _uses_a_cpu(plan: Plan) -> bool:
    return any(device.type == "cpu" for device in plan.devices)


def configs(target: Any, drafter: DrafterConfig, plan: Plan) -> tuple[Any, DrafterConfig]:
    """Shrink a target's config and its drafter's. The drafter taps one layer of each kind."""
    small = shrunk(target)
    taps, width = small.num_hidden_layers - 1, small.hidden_size
    # A GPU's attention kernels depend on the head size.
    head_dim = min(drafter.head_dim, _CPU_HEAD_SIZE) if _uses_a_cpu(plan) else drafter.head_dim
    widths: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1 + (drafter.num_key_value_heads == drafter.num_attention_heads),
        "head_dim": head_dim,
    }
    return small, replace(
        drafter.with_two_layers() if drafter.num_hidden_layers > 2 else drafter,
        **widths,
        conv_group_size=drafter.conv_group_size and math.gcd(drafter.conv_group_size, width),
        selector_top_k=min(drafter.selector_top_k, VOCABULARY),
        num_target_layers=taps + 1,
        target_layer_ids=tuple(range(taps)),
        mask_token_id=drafter.mask_token_id % VOCABULARY,
    )


def differences(real: Plan, small: Plan) -> list[str]:
    """Say how the plan that is tried differs from the real one."""
    pairs: dict[str, list[Any]] = {
        "target_devices": [",".join(map(group_name, plan.target_groups)) for plan in (real, small)],
        "drafter_devices": [",".join(map(str, plan.drafter_devices)) for plan in (real, small)],
        "batches_per_step": [real.batches_per_step, small.batches_per_step],
        "batch_tokens": [real.shape.tokens, small.shape.tokens],
        "anchors": [real.shape.anchors, small.shape.anchors],
        "compiler": [real.tuning.backend, small.tuning.backend] if real.tuning.parts else ["", ""],
    }
    return [
        *(f"{name}: {now} in place of {was}" for name, (was, now) in pairs.items() if was != now),
        *(f"without {part.value}" for part in real.tuning.parts - small.tuning.parts),
    ]
