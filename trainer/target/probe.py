"""Testing that a family of models does what the trainer relies on, before any weights load.

The test runs in fp32 on a shrunken copy of the target with random weights, so it is quick, and
rounding cannot hide a fault. Its reference is the model's own forward pass over one document.
"""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear, pad

from trainer.data.packing import Shape, pack
from trainer.data.tokenization import Document
from trainer.lm_head import FrozenHead
from trainer.target.family import context_length, freeze
from trainer.target.hidden_states import Taps
from trainer.target.kv_cache import Cache
from trainer.target.random_model import VOCABULARY, WINDOW, build, shrunk
from trainer.utils.errors import one_line
from trainer.utils.seeds import generator

_LENGTH = 2 * WINDOW
_DRAFTS = 3
_MAX_WEIGHTS = 10**8
# As a share of the reference's largest value.
_LIMIT = 1e-3


class Unsuitable(Exception):
    """The family cannot be a target. The message says what the test found."""


@torch.no_grad()
def probe(config: Any) -> bool:
    """Raise `Unsuitable`, or return whether the model scales or caps the logits of its head."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsuitable("transformers cannot build it as a causal language model")
    stage = "building a small copy"
    try:
        trials = _Trials(_small_model(config))
        for claim, comparisons in trials.by_claim().items():
            stage = f"the test that {claim}"
            if not all(_is_close(*pair) for pair in comparisons):
                raise Unsuitable(f"it fails the test that {claim}")
    except Unsuitable:
        raise
    except Exception as error:  # An unknown family has many ways to fail.
        line = one_line(error)[:200]
        raise Unsuitable(f"{stage} failed with {type(error).__name__}: {line}") from error
    return not _is_close(trials.head_logits(), trials.logits)


def _small_model(config: Any) -> Any:
    decoder = getattr(build(config, torch.float32, "meta"), "model", None)
    if not hasattr(decoder, "layers") or not hasattr(config, "num_attention_heads"):
        raise Unsuitable("it has no attention layers in `model.layers`")
    context_length(config)
    small = shrunk(config)
    if build(small, torch.float32, "meta").num_parameters() > _MAX_WEIGHTS:
        raise Unsuitable("its config has sizes that the trainer cannot shrink")
    model, draws = build(small, torch.float32, "cpu").eval(), generator(0, "probe")
    # Biases and gates start at zero, where they would hide what they do.
    for weight in model.parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
        weight.add_(torch.randn(weight.shape, generator=draws), alpha=spread)
    return model


def _is_close(ours: Tensor, own: Tensor) -> bool:
    return ours.shape == own.shape and bool((ours - own).abs().max() <= _LIMIT * own.abs().max())


_Pairs = Iterator[tuple[Tensor, Tensor]]


class _Trials:
    """Each trial yields what the trainer's code computes, and what the model does by itself."""

    def __init__(self, model: Any) -> None:
        draws = generator(0, "probe tokens")
        self._ids, self._others = torch.randint(VOCABULARY, (2, _LENGTH), generator=draws)
        own = model(self._ids[None], use_cache=False, output_hidden_states=True)
        self.logits: Tensor = own.logits[0]
        self._states = [states[0] for states in own.hidden_states]
        self._model = freeze(model)

    def by_claim(self) -> dict[str, _Pairs]:
        return {
            "the output of layer i is hidden_states[i+1]": self._taps(self._ids),
            "packed documents stay apart": self._taps(self._others, self._ids),
            "the weights of its head alone give its choice of token": self._ranking(),
            "a rewound cache gives the same logits": self._rewinding(),
            "padding a prompt leaves its logits the same": self._padding(),
        }

    def head_logits(self) -> Tensor:
        return linear(self._states[-1], FrozenHead.of(self._model).head)

    def _taps(self, *documents: Tensor) -> _Pairs:
        packed = [Document(ids, torch.ones(_LENGTH, dtype=torch.bool)) for ids in documents]
        batch = pack(packed, Shape(len(packed) * _LENGTH, 1, 2), generator(0, "probe"), cursor=0)
        layer_ids = range(len(self._model.model.layers) - 1)
        taps = Taps(self._model, layer_ids, torch.device("cpu"))(batch)[-_LENGTH:]
        yield from zip(taps.chunk(len(layer_ids), dim=1), self._states[1:-1], strict=True)

    def _ranking(self) -> _Pairs:
        yield self.logits.gather(1, self.head_logits().argsort()), self.logits.sort().values

    def _rewinding(self) -> _Pairs:
        """Reject drafts inside the attention window, across its end, and past it."""
        cache, done = Cache(self._model.model), _DRAFTS
        cache.extend(self._ids[None, :done])
        cache.enable_rewind(2 * _DRAFTS)
        for accepted in self._ids[done:].split(_DRAFTS):
            hidden = cache.extend(torch.cat([accepted, self._others[:_DRAFTS]])[None])
            cache.rewind(_DRAFTS)
            yield hidden[0, : len(accepted)], self._states[-1][done : done + len(accepted)]
            done += len(accepted)

    def _padding(self) -> _Pairs:
        """Decode two prompts at once, of which the second is padded on the left."""
        ids = torch.stack([self._others, pad(self._ids, (_DRAFTS, -_DRAFTS))])
        positions = torch.arange(_LENGTH) - torch.tensor([[0], [_DRAFTS]])
        cache = Cache(self._model.model)
        for new in (slice(0, _LENGTH - 1), slice(_LENGTH - 1, _LENGTH)):
            visible, at = positions[:, : new.stop] >= 0, positions[:, new].clamp(min=0)
            hidden = cache.extend(ids[:, new], attention_mask=visible, position_ids=at)
            yield hidden[1, -1], self._states[-1][at[1, -1]]
