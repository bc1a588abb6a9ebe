"""AdamW or Muon, with clipping and the paper's schedule, and its state as named tensors."""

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


def muon(matrices: list[Tensor]) -> torch.optim.Muon:
    """Its updates are scaled to the size of AdamW's, so one learning rate serves both."""
    made = torch.optim.Muon(
        matrices, weight_decay=0.1, momentum=0.95, adjust_lr_fn="match_rms_adamw"
    )
    for matrix in matrices:
        made.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
    return made


class Optimizer:
    def __init__(
        self, drafter: Drafter, saved: Mapping[str, Tensor] | None = None, kind: str = "adamw"
    ) -> None:
        """Muon takes the linear layers' matrices, and leaves the other weights to AdamW."""
        self._weights = dict(drafter.named_parameters())
        matrices = {
            name: weight
            for name, weight in self._weights.items()
            if kind == "muon" and weight.ndim == 2 and not name.endswith("codebook")
        }
        others = (weight for name, weight in self._weights.items() if name not in matrices)
        self._optimizers = [adam(others), *([muon([*matrices.values()])] if matrices else [])]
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
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

    def tensors(self, *, wanted: bool = True) -> dict[str, Tensor]:
        """The state by weight name, so it fits any count of ranks. Empty unless `wanted`."""
        return {
            f"{name}.{part}": tensor
            for name, weight in self._weights.items()
            for optimizer in self._optimizers
            for part, tensor in optimizer.state.get(weight, {}).items()
            if wanted
        }
