"""The parts of the tuned path, and the choice of those that a run uses."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch

# Timing kernels against each other could choose another order of summation in each launch, and a
# resumed run would then differ from an unbroken one. For pointwise kernels it only costs time.
_INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True, "triton.autotune_pointwise": False}


class Part(Enum):
    """The values name the parts in messages."""

    TARGET_ATTENTION = "the target's flash attention"
    TARGET_LAYERS = "the target's compiled layers"
    TARGET_GRAPH = "the target's CUDA graph"
    CAST_WEIGHTS = "the drafter's cast weights"
    DRAFTER_LAYERS = "the drafter's compiled layers"
    CROSS_ENTROPY = "the fused cross-entropy"
    DRAFTER_GRAPH = "the drafter's CUDA graph"


TARGET_PARTS = frozenset({Part.TARGET_ATTENTION, Part.TARGET_LAYERS, Part.TARGET_GRAPH})
DRAFTER_PARTS = frozenset(Part) - TARGET_PARTS
GRAPHS = frozenset({Part.TARGET_GRAPH, Part.DRAFTER_GRAPH})


@dataclass(frozen=True)
class Tuning:
    """What a run uses in place of the reference. The default is the reference throughout."""

    parts: frozenset[Part] = frozenset()
    spread_weights: bool = False
    """Whether the drafter threads share out the master weights, and with them the optimizer."""
    flex: bool = True
    """False if flex attention does not work on this GPU, which then uses SDPA as a CPU does."""
    backend: str = "inductor"
    """torch.compile's backend."""

    @staticmethod
    def of(
        targets: Sequence[torch.device],
        drafters: Sequence[torch.device],
        dtype: torch.dtype,
        *,
        graphs: bool = False,
    ) -> "Tuning":
        """Choose all that these devices can run. Flash attention has no fp32 kernel."""
        parts: frozenset[Part] = frozenset()
        for devices, side in ((targets, TARGET_PARTS), (drafters, DRAFTER_PARTS)):
            if dtype == torch.bfloat16 and _on_cuda(devices):
                parts |= side
        tuning = Tuning(parts, spread_weights=_on_cuda(drafters))
        return tuning if graphs else tuning.without(*GRAPHS)

    def __contains__(self, part: Part) -> bool:
        return part in self.parts

    def without(self, *parts: Part) -> "Tuning":
        # Only flash attention gives the target the fixed shapes that its other parts need.
        if Part.TARGET_ATTENTION in parts:
            parts += tuple(TARGET_PARTS)
        # Without compiled layers the drafter may have to use SDPA, whose shapes change.
        if Part.DRAFTER_LAYERS in parts:
            parts += (Part.DRAFTER_GRAPH,)
        return replace(self, parts=self.parts - set(parts))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(function, self.backend)


def _on_cuda(devices: Sequence[torch.device]) -> bool:
    return all(device.type == "cuda" for device in devices)


@functools.cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    # Not `fullgraph`, whose bookkeeping is one counter for the whole process.
    options = _INDUCTOR_OPTIONS if backend == "inductor" else None
    return torch.compile(function, backend=backend, dynamic=False, options=options)
