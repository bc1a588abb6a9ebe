"""Compiled layers for the drafter, and matrices that are cast once a step and not in each batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.attention import Attend
from trainer.model import Drafter, Layer, RMSNorm
from trainer.rope import Rotation
from trainer.tuned.parts import Tuning


class CastLinear(nn.Module):
    """A linear layer whose weight is a bf16 copy of the master's.

    Its backward pass adds to `main_grad` in fp32, inside the matrix product. It sets no `.grad`.
    """

    main_grad: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("main_grad", torch.zeros_like(weight, dtype=torch.float32), False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = _Product.apply(x.to(self.weight.dtype), self.weight, self.main_grad)  # type: ignore[no-untyped-call]
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, main_grad: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, main_grad)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        x, weight, main_grad = ctx.saved_tensors
        _add_product(main_grad, upstream, x)
        return upstream @ weight if ctx.needs_input_grad[0] else None, None, None


@torch.library.custom_op("dflash_trainer::add_product", mutates_args=["total"])
def _add_product(total: Tensor, upstream: Tensor, x: Tensor) -> None:
    if total.is_cuda:
        torch.addmm(total, upstream.T, x, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(upstream.T.float(), x.float())


def use_cast_weights(drafter: Drafter) -> None:
    """Replace each linear layer with a `CastLinear` around the same weight.

    The norms still compute in fp32, but hand on their results in the matrices' dtype.
    """
    for name, module in list(drafter.named_modules()):
        if isinstance(module, nn.Linear):
            drafter.set_submodule(name, CastLinear(module.weight))
        elif isinstance(module, RMSNorm):
            module.output_dtype = drafter.fc.weight.dtype


def main_grads(drafter: Drafter) -> dict[str, Tensor]:
    """The gradients of the cast weights, by the weight's name."""
    modules = drafter.named_modules()
    return {f"{name}.weight": m.main_grad for name, m in modules if isinstance(m, CastLinear)}


def compile_layers(drafter: Drafter, tuning: Tuning) -> None:
    """Compile one layer for all. Their backward passes stay apart, so gradients can leave early."""
    for layer in drafter.layers:
        layer.forward = partial(_run_layer, tuning.compile(Layer.forward), layer)


def _run_layer(
    compiled: Callable[..., Tensor],
    layer: nn.Module,
    x: Tensor,
    context: Tensor,
    rope: Rotation,
    attend: Attend,
) -> Tensor:
    # The first layer's input, and validation, need no gradients. But each would need its own graph.
    with torch.enable_grad():
        output = compiled(layer, _tracked(x), _tracked(context), rope, attend)
    return output if torch.is_grad_enabled() else output.detach()


def _tracked(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_()
