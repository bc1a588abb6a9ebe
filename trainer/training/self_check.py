"""Before step 1: testing each route between GPUs, and each tuned part against its reference.

The parts run a layer or two deep, on a batch of the real shape. So the kernels that are checked are
the very ones that will train, and the warm-up need not compile them again.
"""

import gc
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.data.packing import Batch
from trainer.devices import current, recompile_limit
from trainer.distributed.routes import check_routes
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting
from trainer.model import Drafter, DrafterConfig
from trainer.training.plan import Plan
from trainer.training.replica import Replica
from trainer.training.target_check import Results, attention_results, layer_results
from trainer.tuned import target
from trainer.tuned.drafter import main_grads
from trainer.tuned.parts import DRAFTER_PARTS, TARGET_PARTS, Part, Tuning
from trainer.utils import log
from trainer.utils.seeds import generator

# As a share of the reference's norm. Rounding to bf16 in another order gives up to about 0.01.
_LIMIT = 0.04
_FLEX = "flex attention"
_PLAIN = Tuning(flex=False)


@dataclass(frozen=True)
class Finding:
    part: str
    device: torch.device
    gap: float | None = None
    """The largest difference from the reference, as a share of its norm."""
    fault: str | None = None


def self_check(model: Any, config: DrafterConfig, batch: Batch, plan: Plan) -> Plan:
    """Return the plan without the parts and the direct copies that fail, and name those."""
    plan = replace(plan, staged_routes=check_routes(plan.gpu_pairs))
    if not plan.tuning.parts:
        return plan
    log.notice("compiling the tuned path, and comparing each part with the reference")
    tuning, findings = check_parts(model, config, batch, plan)
    for finding in (finding for finding in findings if finding.fault):
        log.notice(
            f"warning: using slower reference code in place of {finding.part}, "
            f"which on {finding.device} {finding.fault}"
        )
    if gaps := [finding.gap or 0.0 for finding in findings if not finding.fault]:
        count = log.count(len(tuning.parts), "tuned part")
        log.notice(f"using {count}, at most {max(gaps):.1%} from the reference")
    return replace(plan, tuning=tuning)


def check_parts(
    model: Any, config: DrafterConfig, batch: Batch, plan: Plan
) -> tuple[Tuning, list[Finding]]:
    """Try each part on each of its devices, on top of the parts that have passed."""
    trials, findings = _Trials(model, config, batch), []

    def passes(name: str, run: Callable[..., Results], tried: Tuning, on_target: bool) -> bool:
        for device in dict.fromkeys(plan.all_target_devices if on_target else plan.drafter_devices):
            with current(device), recompile_limit(plan.devices):
                findings.append(_compare(name, device, run(device, tried)))
            gc.collect()  # A compiled layer refers to itself, and holds weights on the GPU.
            if findings[-1].fault:
                return False
        return True

    tuning, runs = plan.tuning, trials.by_part()
    if not any(map(target.has_fixed_shapes, model.model.layers)):
        tuning = tuning.without(Part.TARGET_LAYERS)  # There is no layer to compile.
    for index, part in enumerate(Part):
        if part in tuning:
            tried = tuning.without(*list(Part)[index + 1 :])
            # Alone, flex would compile a graph that the compiled layers do not need.
            tried = replace(tried, flex=Part.DRAFTER_LAYERS in tried)
            if not passes(part.value, runs[part], tried, part in TARGET_PARTS):
                tuning = tuning.without(part)
    if plan.tuning.parts & DRAFTER_PARTS and Part.DRAFTER_LAYERS not in tuning:
        tuning = replace(tuning, flex=passes(_FLEX, trials.drafter, Tuning(), on_target=False))
    return tuning, findings


def _compare(part: str, device: torch.device, results: Results) -> Finding:
    worst = 0.0
    try:
        for name, ours, reference in results:
            gap = float((ours.float() - reference.float()).norm() / reference.float().norm())
            if not gap <= _LIMIT:
                return Finding(part, device, gap, f"missed {name} by {gap:.1%}")
            worst = max(worst, gap)
    except torch.OutOfMemoryError:
        raise  # The reference needs more.
    except Exception as error:  # noqa: BLE001 - a compiler has many ways to fail
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a compiler's errors.
        line = str(cause).strip().partition("\n")[0][:300]
        return Finding(part, device, fault=f"failed with {type(cause).__name__}: {line}")
    return Finding(part, device, worst)


def _gradients(replica: Replica) -> dict[str, Tensor]:
    gradients: dict[str, Any] = {name: w.grad for name, w in replica.drafter.named_parameters()}
    return {f"the gradient of {n}": x for n, x in (gradients | main_grads(replica.drafter)).items()}


class _Trials:
    """Small computations, each run with a tuning and without."""

    def __init__(self, model: Any, config: DrafterConfig, batch: Batch) -> None:
        self._model, self._config, self._batch = model, config, batch
        self._draws, self._last_tap = generator(0, "self-check"), max(config.target_layer_ids)

    def by_part(self) -> dict[Part, Callable[[torch.device, Tuning], Results]]:
        return {
            Part.TARGET_ATTENTION: self.attention,
            Part.TARGET_LAYERS: self.target,
            Part.TARGET_GRAPH: self.target_graph,
            Part.CAST_WEIGHTS: self.drafter,
            Part.DRAFTER_LAYERS: self.drafter,
            Part.CROSS_ENTROPY: self.cross_entropy,
            Part.DRAFTER_GRAPH: self.drafter_graph,
        }

    def attention(self, device: torch.device, tuning: Tuning) -> Results:
        """Alone first, since a layer's other work could hide a fault in its attention."""
        config, edges = self._config, [0, 1, 200, 270, 600]
        heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        q, k, v = (self._random(device, edges[-1], n, config.head_dim) for n in heads)
        documents = target.locate_documents([b - a for a, b in itertools.pairwise(edges)], device)
        for window in (0, 8):
            options = config.head_dim**-0.5, window
            exact = target.attend_each_document(q.float(), k.float(), v.float(), edges, *options)
            yield "the output", target.packed_attention(q, k, v, *documents, *options), exact
        yield from attention_results(self._model, self._last_tap, len(self._batch.ids), device)
        yield from self.target(device, tuning)

    def target(self, device: torch.device, tuning: Tuning) -> Results:
        return layer_results(self._model, self._last_tap, self._batch, device, tuning)

    def target_graph(self, device: torch.device, tuning: Tuning) -> Results:
        if not all(map(target.has_fixed_shapes, self._model.model.layers)):
            raise NotImplementedError("experts and recurrent layers cannot be captured")
        yield from self.target(device, tuning)

    def drafter(self, device: torch.device, tuning: Tuning) -> Results:
        config, batch = self._config, self._batch.to(device)
        head = FrozenHead(*[self._frozen.embedding.to(device)] * 2)
        taps = self._random(device, len(batch.ids), self._shallow.fc.in_features)
        upstream = self._random(device, *batch.labels[:, 1:].shape, config.hidden_size)
        previous = batch.labels[:, :-1].reshape(-1, 1)
        shape = len(previous), config.selector_top_k
        candidates = torch.randint(config.vocab_size, shape, generator=self._draws).to(device)
        pull = self._random(device, *shape).float()[:, None]

        def results(chosen: Tuning) -> dict[str, Tensor]:
            replica = Replica(self._shallow, head, chosen)
            replica.drafter.load_state_dict(self._shallow.state_dict())
            # Twice, since the second batch must add to the first one's gradients.
            for _ in range(2):
                hidden = replica.draft(batch, taps)
                outputs = {hidden: upstream.to(hidden.dtype)}
                if selector := replica.drafter.candidate_selector:
                    outputs[selector(hidden.flatten(0, 1), previous, candidates)] = pull
                torch.autograd.backward(list(outputs), list(outputs.values()))
            return {"the output": hidden.detach(), **_gradients(replica)}

        ours, exact = results(tuning), results(_PLAIN)
        yield from ((name, ours[name], exact[name]) for name in exact)

    def cross_entropy(self, device: torch.device, tuning: Tuning) -> Results:
        plain = FrozenHead(*[self._frozen.head.to(device)] * 2)
        fused = Replica(self._shallow, plain, tuning).head
        labels = self._batch.to(device).labels[:, 1:]
        # Logits of about unit variance. In every other block, the label's is raised by 10.
        rows = plain.head[labels].float()
        hidden = self._random(device, *rows.shape).float() / rows.norm(dim=-1).mean()
        hidden[::2] += 10 * rows[::2] / rows[::2].square().sum(-1, keepdim=True).clamp(min=1e-9)
        gradients = torch.empty_like(hidden), torch.empty_like(hidden)
        count = self._config.selector_top_k
        best = [labels.new_empty(*labels.shape, count) if count else None for _ in range(2)]
        ours, exact = (
            fused.score(hidden, labels, gradients[0], best[0]),
            plain.score(hidden, labels, gradients[1], best[1]),
        )
        yield "the losses", ours[0], exact[0]
        yield "the correct drafts", ours[1] + 1, exact[1] + 1
        yield "the gradient", *gradients
        if count:
            # By their logits, since rounding may swap two candidates that are nearly equal.
            logits = [plain.head[ids] @ hidden.to(plain.head.dtype)[..., None] for ids in best]
            yield "the candidates", logits[0], logits[1]

    def drafter_graph(self, device: torch.device, tuning: Tuning) -> Results:
        """Against the same kernels launched one by one, which have passed already."""
        replica = Replica(self._shallow, self._frozen.to(device), tuning)
        replica.drafter.load_state_dict(self._shallow.state_dict())
        batch, weighting = self._batch.to(device), Weighting()
        taps = self._random(device, len(batch.ids), self._shallow.fc.in_features)
        replica.capture(batch, taps, weighting)
        sums = replica.backpropagate(batch, taps, weighting)
        doubled = {name: 2 * gradient for name, gradient in _gradients(replica).items()}
        yield "the loss", replica.replay(batch, taps), sums
        yield from ((name, x, doubled[name]) for name, x in _gradients(replica).items())

    @cached_property
    def _shallow(self) -> Drafter:
        """Only the first layer's gradients show the second one's gradient for its input."""
        drafter = Drafter(self._config.with_two_layers(), self._draws)
        # Some of DFlash2's weights start at zero, which would hide a fault in their products.
        for weight in (weight for weight in drafter.parameters() if not weight.any()):
            torch.nn.init.normal_(weight, std=0.2 / weight.shape[1] ** 0.5, generator=self._draws)
        return drafter

    @property
    def _frozen(self) -> FrozenHead:
        return FrozenHead.of(self._model)

    def _random(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._draws).to(device, self._frozen.head.dtype)
