"""AdamW or Muon, with clipping and the paper's schedule, and its state as named tensors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.model import Drafter

MAX_GRAD_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq")
_STATE = ("step", *MOMENTS)
_MUON_MOMENTUM = 0.95
_MUON_DECAY = 0.1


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


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al., 2024).

    torch's Muon always multiplies in bfloat16, which takes up to 60 times as long on a device that
    has no instructions for it. This one multiplies in `dtype`.
    """

    def __init__(self, matrices: list[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype
        for matrix in matrices:
            self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)

    @torch.no_grad()
    def step(self, closure: object = None) -> Any:
        rate = self.param_groups[0]["lr"]
        for matrix, state in self.state.items():
            if matrix.grad is not None:
                momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MUON_MOMENTUM)
                ahead = matrix.grad.lerp(momentum, _MUON_MOMENTUM).to(self._dtype)
                # The size of AdamW's updates, so that one learning rate serves both.
                size = 0.2 * math.sqrt(max(matrix.shape))
                matrix.mul_(1 - rate * _MUON_DECAY).add_(_orthogonal(ahead), alpha=-rate * size)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T  # Its Gram matrix is the smaller one.
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class Optimizer:
    def __init__(
        self,
        drafter: Drafter,
        saved: Mapping[str, Tensor] | None = None,
        kind: str = "adamw",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Muon takes the linear layers' matrices, in `dtype`, and leaves the rest to AdamW."""
        self._weights = dict(drafter.named_parameters())
        matrices = {
            name: weight
            for name, weight in self._weights.items()
            if kind == "muon" and weight.ndim == 2 and not name.endswith("codebook")
        }
        others = (weight for name, weight in self._weights.items() if name not in matrices)
        self._optimizers: list[torch.optim.Optimizer] = [adam(others)]
        if matrices:
            self._optimizers.append(Muon([*matrices.values()], dtype))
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
