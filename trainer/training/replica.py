"""One drafter thread's copy of the drafter, with the tuned parts that the run uses."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.attention import Kernel, dense, sdpa
from trainer.data.packing import Batch
from trainer.lm_head import FrozenHead
from trainer.loss import Scores, Weighting, backpropagate, draft, score
from trainer.model import Drafter
from trainer.tuned.cross_entropy import FusedHead
from trainer.tuned.drafter import compile_layers, main_grads, use_cast_weights
from trainer.tuned.graph import Graph
from trainer.tuned.parts import Part, Tuning


class Replica:
    """It has the device and the dtype of `head`. Its weights are not set until they are shared."""

    def __init__(self, master: Drafter, head: FrozenHead, tuning: Tuning) -> None:
        self.device, cast = head.head.device, Part.CAST_WEIGHTS in tuning
        weights: dict[int, Any] = {}
        matrices = {module.weight for module in master.modules() if isinstance(module, nn.Linear)}
        for weight in master.parameters():
            dtype = head.head.dtype if cast and weight in matrices else weight.dtype
            if (weight.device, weight.dtype) == (self.device, dtype):
                weights[id(weight)] = nn.Parameter(weight.detach())
            else:
                weights[id(weight)] = nn.Parameter(head.head.new_empty(weight.shape, dtype=dtype))
        self.drafter = copy.deepcopy(master, weights)
        self.head = head
        self._graph: Graph | None = None
        self._captured_gradients: dict[Tensor, Tensor] = {}
        self._kernel: Kernel | None = None if tuning.flex else sdpa
        if cast:
            use_cast_weights(self.drafter)
        if Part.DRAFTER_LAYERS in tuning:
            compile_layers(self.drafter, tuning)
            if self.device.type == "cpu":
                self._kernel = dense
        if Part.CROSS_ENTROPY in tuning:
            self.head = FusedHead(head.embedding, head.head, tuning)

    def draft(self, batch: Batch, taps: Tensor) -> Tensor:
        return draft(self.drafter, self.head, batch, taps, self._kernel)

    def score(self, batch: Batch, taps: Tensor) -> Scores:
        return score(self.drafter, self.head, self.draft(batch, taps), batch.labels)

    def backpropagate(self, batch: Batch, taps: Tensor, weighting: Weighting) -> Tensor:
        return backpropagate(self.drafter, self.head, batch, taps, weighting, self._kernel)

    def capture(self, batch: Batch, taps: Tensor, weighting: Weighting) -> None:
        """Capture `backpropagate` on inputs of these shapes, for `replay`."""

        def train(taps: Tensor, *tensors: Any) -> Tensor:
            static = replace(batch, **dict(zip(batch.tensors(), tensors, strict=True)))
            return self.backpropagate(static, taps, weighting)

        self._graph = Graph(train, *map(torch.zeros_like, (taps, *batch.tensors().values())))
        weights = self.drafter.parameters()
        self._captured_gradients = {w: w.grad for w in weights if w.grad is not None}
        self.zero_grad()

    def replay(self, batch: Batch, taps: Tensor) -> Tensor:
        """Like `backpropagate`, but no hook of autograd runs."""
        assert self._graph, "`capture` comes first"
        return self._graph(taps, *batch.tensors().values())

    def zero_grad(self) -> None:
        self.drafter.zero_grad()
        # The graph adds to the very tensors that were the gradients at its capture.
        for weight, gradient in self._captured_gradients.items():
            weight.grad = gradient.zero_()
        for gradient in main_grads(self.drafter).values():
            gradient.zero_()
