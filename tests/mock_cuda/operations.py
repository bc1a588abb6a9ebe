"""Observing each operator that torch dispatches and each kernel that Inductor launches."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.mock_cuda.counters import native


@dataclass(frozen=True)
class Operation:
    name: str
    """Such as `aten.mm`, or a Triton kernel's."""
    arguments: dict[str, Any]
    reads: list[Tensor]
    writes: list[Tensor]
    launched: bool
    """Whether it launched a kernel. A view or a plain copy does not."""
    source: str = ""
    """A Triton kernel's code."""


Observer = Callable[[Operation], None]

# Operations take turns, so that an observer sees them in the order of their launches.
_turn = threading.RLock()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Report the operations of this thread, the threads that it starts, pools, and autograd."""
    submit = ThreadPoolExecutor.submit
    run_thread, run_kernel = threading.Thread.run, CachingAutotuner.run

    def observed(work: Callable[..., Any], *arguments: Any) -> Any:
        with _Operators(observer):
            return work(*arguments)

    def observed_kernel(kernel: Any, *values: Any, **options: Any) -> None:
        arguments = dict(zip(kernel.fn.arg_names, values, strict=False))
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        reads = [x for name, x in tensors.items() if not name.startswith("out_ptr")]
        writes = [x for name, x in tensors.items() if "out_ptr" in name]
        with _turn:
            native.mock_forget_kernels()
            run_kernel(kernel, *values, **options)  # type: ignore[no-untyped-call]
            observer(Operation(kernel.fn.__name__, arguments, reads, writes, True, kernel.fn.src))

    with (
        patch.object(threading.Thread, "run", lambda thread: observed(run_thread, thread)),
        patch.object(ThreadPoolExecutor, "submit", lambda pool, *job: submit(pool, observed, *job)),
        patch.object(CachingAutotuner, "run", observed_kernel),
        _Operators(observer),
    ):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, compiled functions would run eagerly."""
        return True

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _turn:
            native.mock_forget_kernels()
            result = op(*args, **(kwargs or {}))
            if not op.is_view:
                self._observer(_describe(op, args, kwargs or {}, result))
        return result


def _describe(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Operation:
    schema = op._schema.arguments
    arguments = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
    changed = [arguments.get(a.name) for a in schema if a.is_write]
    reads = _tensors([arguments.get(a.name) for a in schema if not a.is_out])
    writes = _tensors(changed or result)
    return Operation(str(op.overloadpacket), arguments, reads, writes, native.mock_has_launched())


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.numel()]
