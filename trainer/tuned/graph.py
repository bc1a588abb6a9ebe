"""Replaying a batch's kernels as one CUDA graph, which costs the GIL almost nothing."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.devices import on_streams


class Graph:
    """`function` on tensors like `inputs`, which the graph keeps, and overwrites in each call.

    Capture this before the threads start. They may then share it.
    """

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self._inputs, self._lock, device = inputs, threading.Lock(), inputs[0].device
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream(device))
        with on_streams([stream]):
            # Compiling, and cuBLAS's workspace for this stream, cannot be captured.
            function(*inputs)
            # NCCL's own threads may call CUDA meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = function(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        with self._lock:
            for static, new in zip(self._inputs, inputs, strict=True):
                static.copy_(new)
            self._graph.replay()
            return self._output.clone()
