"""Reading the outputs of chosen target layers (the taps), which are the drafter's input.

Shapes: S tokens in a batch, hidden size H, K tapped layers.
"""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trainer.data.packing import Batch
from trainer.devices import Group, as_group, copy_to, upload
from trainer.distributed.routes import Routes
from trainer.target.family import replacing
from trainer.target.recurrent import EachDocument, wrap_recurrent
from trainer.target.split import Links, assign_layers
from trainer.tuned.graph import Graph
from trainer.tuned.parts import Part, Tuning
from trainer.tuned.target import Documents, locate_documents, tune

# A CUDA graph's attention always has this many, most of them empty. Each costs a little time.
_GRAPH_DOCUMENTS = 32


class _Pass(threading.local):
    """The state of the current thread's forward pass."""

    def __init__(self) -> None:
        self.outputs: dict[int, Tensor] = {}
        self.lengths: list[int] = []


class Recorder:
    """Records the outputs of some layers. transformers' `hidden_states` would keep all layers."""

    def __init__(self, layers: nn.ModuleList, layer_ids: Sequence[int]) -> None:
        self._layer_ids, self._pass = layer_ids, _Pass()
        # The layers of a split target have their outputs on several devices.
        self._gather = getattr(layers, "gather_tap", lambda tap: tap)
        self._hooks = [layers[i].register_forward_hook(partial(self._keep, i)) for i in layer_ids]

    def _keep(self, layer_id: int, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        self._pass.outputs[layer_id] = output[0]

    def take(self) -> Tensor:
        """Return and clear the taps of this thread's last pass over T tokens, [T, K*H]."""
        outputs, self._pass.outputs = self._pass.outputs, {}
        return torch.cat([self._gather(outputs[i]) for i in self._layer_ids], dim=-1)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class Taps:
    """The target's layers up to the last tap. Threads may share one.

    On a group of devices the taps end up on the last, so the first is free for another batch.
    """

    def __init__(
        self,
        model: Any,
        layer_ids: Sequence[int],
        device: torch.device | Group,
        tuning: Tuning | None = None,
        routes: Routes | None = None,
        reserved: Mapping[torch.device, int] | None = None,
    ) -> None:
        group = as_group(device)
        layers = model.model.layers[: max(layer_ids) + 1]
        trunk = replacing(model.model, layers=layers, norm=nn.Identity())
        homes = assign_layers(trunk, layers, group, reserved or {})
        self._trunk = copy_to(trunk, group[0], share=True, elsewhere=homes)
        self._device, self._pass = group[0], _Pass()
        this_pass = self._pass
        wrap_recurrent(self._trunk.layers, lambda x: EachDocument(x, lambda: this_pass.lengths))
        self._tuning = tuning or Tuning()
        self._graph: Graph | None = None
        if Part.TARGET_ATTENTION in self._tuning:
            tune(self._trunk, self._tuning)
        if len(group) > 1:
            Links(group[0], routes or Routes()).connect(self._trunk, homes.values(), group[-1])
        self._recorder = Recorder(self._trunk.layers, layer_ids)

    @property
    def embedding(self) -> Tensor:
        weight: Tensor = self._trunk.get_input_embeddings().weight
        return weight

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """Run a batch that is on the CPU. Returns its taps, [S, K*H], with zeros for padding."""
        is_tuned = Part.TARGET_ATTENTION in self._tuning
        # The tuned path runs the padding too, so that its shapes never change.
        length = len(batch.ids) if is_tuned else batch.tokens
        starts = (batch.positions[:length] == 0).nonzero()[:, 0]
        self._pass.lengths = lengths = starts.diff(append=torch.tensor([length])).tolist()
        ids, positions = (
            upload(x[None, :length], self._device) for x in (batch.ids, batch.positions)
        )
        if not is_tuned:
            return pad(self._reference(ids, positions, lengths), (0, 0, 0, len(batch.ids) - length))
        if Part.TARGET_GRAPH in self._tuning and not self._graph:
            self._graph = self._capture(ids)
        edges, sizes = locate_documents(lengths, self._device)
        if self._graph and len(lengths) <= _GRAPH_DOCUMENTS:
            taps = self._graph(ids, positions, edges)
        else:
            taps = self._forward(ids, positions, (edges, sizes))
        taps[batch.tokens :] = 0
        return taps

    def _reference(self, ids: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        if self._trunk.config._attn_implementation != "eager":
            return self._forward(ids, positions)
        # Eager attention stores every score, even between documents. And in some releases of
        # transformers, gpt-oss lets packed documents see each other.
        taps = []
        for document in zip(*(torch.split(x, lengths, 1) for x in (ids, positions)), strict=True):
            self._pass.lengths = [document[0].numel()]
            taps.append(self._forward(*document))
        return torch.cat(taps)

    def _capture(self, like: Tensor) -> Graph:
        tokens = like.numel()
        sizes = torch.tensor([min(_GRAPH_DOCUMENTS, tokens), tokens])

        def forward(ids: Tensor, positions: Tensor, edges: Tensor) -> Tensor:
            return self._forward(ids, positions, (edges, sizes))

        edges, _ = locate_documents([tokens], self._device)
        return Graph(forward, torch.zeros_like(like), torch.zeros_like(like), edges)

    def _forward(
        self, ids: Tensor, positions: Tensor, documents: Documents | None = None
    ) -> Tensor:
        # transformers separates packed documents by position only without a cache or a mask.
        packed = {"packed_documents": documents} if documents else {}
        self._trunk(input_ids=ids, position_ids=positions, use_cache=False, **packed)
        return self._recorder.take()
