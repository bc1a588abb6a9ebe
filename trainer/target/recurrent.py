"""Making the recurrent layers of a hybrid target safe for threads and for packed documents."""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_launch_lock = threading.Lock()


def _has_triton_kernels() -> bool:
    """transformers has imported flash-linear-attention by now, if it can."""
    return sys.modules.get("fla") is not None


def wrap_recurrent(layers: nn.ModuleList, wrapper: Callable[[Any], nn.Module]) -> None:
    for layer in layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = wrapper(layer.linear_attn)


class Serialized(nn.Module):
    """Lets one thread at a time launch a layer's Triton kernels. The GPUs still run in parallel.

    flash-linear-attention tunes its kernels on first use, and Triton's autotuner keeps a call's
    arguments on the shared kernel object, where a second thread would clear them.
    """

    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _launch_lock if _has_triton_kernels() else nullcontext():
            return self.recurrent(*args, **kwargs)


class EachDocument(nn.Module):
    """Runs the layer on one document at a time, since its state ignores masks and positions."""

    def __init__(self, recurrent: nn.Module, lengths: Callable[[], list[int]]) -> None:
        super().__init__()
        self.recurrent, self._lengths = Serialized(recurrent), lengths

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        documents = torch.split(hidden_states, self._lengths(), dim=1)
        return torch.cat([self.recurrent(document) for document in documents], dim=1)
