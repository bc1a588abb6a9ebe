"""The GPU memory that running threads need on top of one batch's forward and backward pass.

The warm-up holds that much while it trains a batch, so a GPU that is too small fails before step 1.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trainer.model import Drafter
from trainer.training.plan import Plan

QUEUE_DEPTH = 2
# Each thread gets a cuBLAS workspace of its own, of up to 32 MiB, and the allocator rounds up.
_BYTES_PER_THREAD = 64 * 2**20
# With its activations and the head: what Qwen3-8B's recipe needs beside its target, on the mock.
_BYTES_PER_DRAFTER_WEIGHT = 30


def drafter_memory(plan: Plan, drafter: Drafter) -> dict[torch.device, int]:
    """Roughly the bytes that training takes on each device. A split target leaves them free."""
    each = _BYTES_PER_DRAFTER_WEIGHT * sum(weight.numel() for weight in drafter.parameters())
    return {device: each * plan.drafter_devices.count(device) for device in plan.drafter_devices}


def working_memory(device: torch.device, work: Callable[[], object]) -> int:
    """Return the most bytes that `work` needs at once on a GPU. On a CPU, skip it."""
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def headroom(
    plan: Plan, drafter: Drafter, taps: int, working: Mapping[torch.device, int]
) -> list[Tensor]:
    """Allocate it. `taps` is the bytes of a batch's taps, and `working` a target's on each GPU."""
    targets, drafters = plan.target_groups, plan.drafter_devices
    sizes = {name: weight.nbytes for name, weight in drafter.named_parameters()}
    held, owners = [], plan.owners(drafter)
    for device in {device for device in plan.devices if device.type == "cuda"}:
        # Validation runs the first target beside its own thread.
        passes = plan.all_target_devices.count(device)
        passes += device in targets[0] and device not in drafters
        needed = passes * working.get(device, 0)
        needed += plan.devices.count(device) * _BYTES_PER_THREAD
        if threads := drafters.count(device):
            # Every queue is full, and each target waits with one more batch.
            needed += taps * len(targets) * (threads * QUEUE_DEPTH + 1)
        # The host is ahead of the GPUs, so all arriving gradients get memory before any is freed.
        # A GPU that owns every weight gets less room, and its allocator waits when that is full.
        owned = sum(size for name, size in sizes.items() if drafters[owners[name]] == device)
        needed += min(owned * (len(drafters) - threads), sum(sizes.values()))
        if device == drafters[0] and plan.rank_env.size > 1:
            needed += sum(sizes.values())  # Ranks exchange flat copies of them.
        held.append(hold(device, needed))
    return held


def hold(device: torch.device, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
