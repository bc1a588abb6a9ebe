"""AdamW with clipping and the paper's schedule, and its state as named tensors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.model import Drafter

MAX_GRAD_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq")
_STATE = ("step", *MOMENTS)


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    warmup_ratio: float

    def rate(self, step: int) -> float:
        """The learning rate of `step`, counted from 1: linear warm-up, then cosine decay."""
        warmup = max(1, round(self.steps * self.warmup_ratio))
        if step <= warmup:
            return self.lr * step / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup + 1))) / 2


def adam(weights: Iterable[Tensor]) -> torch.optim.AdamW:
    """Allocate AdamW's state now, so that a GPU that is too small fails in the warm-up."""
    made = torch.optim.AdamW(weights, weight_decay=0.0, fused=True)
    for weight in made.param_groups[0]["params"]:
        for part in _STATE:
            made.state[weight][part] = weight.new_zeros(() if part == "step" else weight.shape)
    return made


class Optimizer:
    def __init__(self, drafter: Drafter, saved: Mapping[str, Tensor] | None = None) -> None:
        self._weights = dict(drafter.named_parameters())
        self._adam = adam(self._weights.values())
        if saved:
            for name, tensor in self.tensors().items():
                tensor.copy_(saved[name])

    def clip(self) -> float:
        """Clip the gradient, and return its norm before clipping."""
        groups: dict[torch.device, list[Tensor]] = {}
        for weight in self._weights.values():
            if weight.grad is not None:
                groups.setdefault(weight.device, []).append(weight.grad)
        # The devices' norms meet on the host. torch would copy them over untested routes.
        norms = [torch.nn.utils.get_total_norm(group) for group in groups.values()]
        norm = math.hypot(*map(float, norms))
        if (scale := float(MAX_GRAD_NORM / (torch.tensor(norm) + 1e-6))) < 1:
            for group in groups.values():
                torch._foreach_mul_(group, scale)
        return norm

    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()

    def tensors(self, *, wanted: bool = True) -> dict[str, Tensor]:
        """Adam's state by weight name, so it fits any count of ranks. Empty unless `wanted`."""
        return {
            f"{name}.{part}": self._adam.state[weight][part]
            for name, weight in self._weights.items()
            for part in _STATE
            if wanted
        }
