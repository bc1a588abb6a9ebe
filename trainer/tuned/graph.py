"""Replaying the target's forward pass as one CUDA graph, which costs the GIL almost nothing."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.devices import on_streams
from trainer.tuned.target import Documents, locate_documents

MAX_DOCUMENTS = 32
"""The graph's attention always has this many, most of them empty. Each costs a little time."""

Forward = Callable[[Tensor, Tensor, Documents], Tensor]
"""Ids and positions, each [1, S], and their documents -> the taps."""


class Graph:
    """Capture this before the threads start. They may then share it."""

    def __init__(self, forward: Forward, tokens: int, device: torch.device) -> None:
        ids, positions = (torch.zeros(1, tokens, dtype=torch.long, device=device) for _ in range(2))
        edges, _ = locate_documents([tokens], device)
        self._inputs, self._lock = (ids, positions, edges), threading.Lock()
        documents = edges, torch.tensor([min(MAX_DOCUMENTS, tokens), tokens])
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream(device))
        with on_streams([stream]):
            # Compiling, and cuBLAS's workspace for this stream, cannot be captured.
            forward(ids, positions, documents)
            # NCCL's own threads may call CUDA meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = forward(ids, positions, documents)

    def __call__(self, ids: Tensor, positions: Tensor, documents: Documents) -> Tensor:
        with self._lock:
            for static, new in zip(self._inputs, (ids, positions, documents[0]), strict=True):
                static.copy_(new)
            self._graph.replay()
            return self._output.clone()
