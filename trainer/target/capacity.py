"""Whether a target fits its devices, judged from its config before any weights load.

Only the target's own weights are counted, and against all of a device's memory. So a target that
would fit is never refused, and one that barely passes may still run out of memory in the warm-up.
"""

import math
from collections.abc import Sequence

import torch

from trainer.devices import Group, group_name, memory_of, weight_bytes
from trainer.target.loading import Target
from trainer.target.random_model import build
from trainer.utils.errors import InputError

# The share of a GPU that the advice fills with weights. The rest is for the work.
_ADVISED_SHARE = 0.75


def require_room(
    target: Target, groups: Sequence[Group], last_tap: int | None = None, *, warm: bool = False
) -> None:
    """Training holds only the embedding and the layers up to `last_tap`. Decoding holds all.

    A `warm` start cannot choose its taps.
    """
    model = build(target.config, target.dtype, "meta")
    whole = needed = weight_bytes(model)
    subject = target.name
    if last_tap is not None:
        needed = weight_bytes(model.get_input_embeddings(), *model.model.layers[: last_tap + 1])
        subject += f", up to layer {last_tap},"
    for group in dict.fromkeys(groups):
        if needed > (room := sum(map(memory_of, set(group)))):
            raise InputError(
                f"{subject} takes {_size(needed, target)}, "
                f"but {group_name(group)} has {_gib(room)}",
                _ways_out(target, group, needed, room, may_tap=last_tap is not None and not warm),
            )
    # Weights that are used as they are stored stay in their files until a GPU gets them.
    is_converted = target.quantization or target.config.dtype not in (None, target.dtype)
    if is_converted and whole > (room := memory_of(torch.device("cpu"))):
        raise InputError(
            f"{target.name} takes {_size(whole, target)}, and is converted to that in "
            f"the host's memory, which has {_gib(room)}",
            "give the machine or its container more memory, or use a checkpoint that is stored "
            "in that dtype",
        )


def _ways_out(target: Target, group: Group, needed: int, room: float, *, may_tap: bool) -> str:
    ways = ["give the machine or its container more memory"]
    if group[0].type == "cuda":
        count = math.ceil(needed * len(set(group)) / (room * _ADVISED_SHARE))
        names = "+".join(f"cuda:{index}" for index in range(count))
        ways = [f"split it over {count} such GPUs with --target-devices {names}"]
    if target.dtype == torch.float32 and needed / 2 < room:
        ways.insert(0, "halve it with --dtype bfloat16")
    if may_tap:
        ways.append("tap earlier layers with --target-layer-ids")
    return ", or ".join(ways)


def _size(size: int, target: Target) -> str:
    origin = f" (expanded from {target.quantization})" if target.quantization else ""
    return f"{_gib(size)} in {str(target.dtype).removeprefix('torch.')}{origin}"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
