"""Telling the mock which bytes each kernel uses, so that it can find races between streams."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tests.mock_cuda.counters import native
from tests.mock_cuda.operations import Operation, observing


@contextmanager
def watching() -> Iterator[None]:
    """Count races in `counters.take().races`. Threads must start inside the block to be seen."""
    native.mock_watch_for_races(True)
    try:
        with observing(_report):
            yield
    finally:
        native.mock_watch_for_races(False)


def _report(operation: Operation) -> None:
    reads, writes, name = operation.reads, operation.writes, operation.name.encode()
    on_gpu = [tensor for tensor in reads + writes if tensor.is_cuda]
    if operation.name.startswith("c10d.") and on_gpu:
        # A fake collective stands for NCCL's kernel, whose first argument is its result.
        stream = torch.cuda.current_stream(on_gpu[0].device).cuda_stream
        native.mock_launch(name, ctypes.c_void_p(stream))
        writes = reads[:1]
    report = native.mock_kernel_access if on_gpu else native.mock_host_access
    for tensors, is_written in ((reads, False), (writes, True)):
        for tensor in tensors:
            report(ctypes.c_void_p(tensor.data_ptr()), _extent(tensor), is_written, name)


def _extent(tensor: Tensor) -> ctypes.c_size_t:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return ctypes.c_size_t((last + 1) * tensor.element_size())
