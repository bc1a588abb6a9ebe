"""Random models, short training runs on them, and comparing two runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu_check.check import CheckFailed, Setup, Size
from trainer import fx_patch
from trainer.commands.bench import random_documents
from trainer.config.rank_env import RankEnv
from trainer.data.packing import Batch, some_batches
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.model import Drafter, DrafterConfig
from trainer.optimizer import Optimizer
from trainer.target.drafter_config import default_layer_ids, with_method, with_window
from trainer.target.random_model import random_model
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.self_check import self_check
from trainer.utils.seeds import generator

_ROPE_THETA = 1e6
Step = Callable[[], tuple[float, dict[str, Tensor]]]
"""Takes a step, and returns its loss and its gradients."""


def plan_for(
    size: Size,
    targets: Sequence[str],
    drafters: Sequence[str] | None = None,
    rank_env: RankEnv | None = None,
    **settings: Any,
) -> Plan:
    """The plan that `train` would make for these devices and settings."""
    settings |= {"target_devices": targets, "drafter_devices": drafters}
    return Plan.of(replace(size.settings, **settings), rank_env)


def _dimensions(size: Size) -> dict[str, Any]:
    return {
        "hidden_size": size.width,
        "intermediate_size": 3 * size.width,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": size.head_dim,
        "vocab_size": size.words,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
    }


def target_config(size: Size, family: str = "qwen3", depth: int | None = None) -> Any:
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=depth or size.depth, **_dimensions(size)
    )
    config.rope_parameters["rope_theta"] = _ROPE_THETA
    return config


def drafter_config(size: Size) -> DrafterConfig:
    layers = size.settings.drafter_layers
    plain = DrafterConfig(
        num_hidden_layers=layers,
        rope_theta=_ROPE_THETA,
        num_target_layers=size.depth,
        target_layer_ids=default_layer_ids(size.depth, layers),
        block_size=size.settings.block_size,
        mask_token_id=size.words - 1,
        **_dimensions(size),
    )
    return with_window(with_method(plain, size.settings.method), size.settings.sliding_window)


def new_drafter(size: Size) -> Drafter:
    return Drafter(drafter_config(size), generator(0, "weights"))


def own_batches(drafter: Drafter, plan: Plan) -> Iterator[Batch]:
    """`bench`'s documents, packed."""
    documents = random_documents(drafter, plan)
    lengths = torch.tensor([len(document.ids) for document in documents])
    own = partial(plan.rank_env.takes, per_step=plan.batches_per_step)
    return some_batches(documents, lengths, plan.shape, 0, 0, own)


def _small_target(size: Size, dtype: torch.dtype) -> Any:
    """On the CPU, with the same values in either dtype."""
    model = random_model(target_config(size), torch.bfloat16)
    return model.float() if dtype == torch.float32 else model


def checked(size: Size, plan: Plan) -> Plan:
    """Drop what fails the trainer's own check, so that one bad part does not fail every check."""
    fx_patch.install()
    drafter = new_drafter(size)
    batch = next(own_batches(drafter, plan))
    return self_check(_small_target(size, plan.dtype), drafter.config, batch, plan)


@contextmanager
def training(
    size: Size, plan: Plan, ranks: Ranks | None = None, *, sharded: bool = False
) -> Iterator[Step]:
    """A run that is warmed up, and that validates after each step."""
    fx_patch.install()
    drafter = plan.distribute(new_drafter(size))
    optimizer = (
        ShardedOptimizer(drafter, ranks, None, None) if ranks and sharded else Optimizer(drafter)
    )
    pipeline = Pipeline(_small_target(size, plan.dtype), drafter, plan)
    pipeline.warm_up(first := next(own_batches(drafter, plan)))
    pipeline.connect(ranks or Ranks(), sharded=sharded)

    def step() -> tuple[float, dict[str, Tensor]]:
        sums = pipeline.step()
        gradients = {
            name: weight.grad.to("cpu", copy=True)
            for name, weight in drafter.named_parameters()
            if weight.grad is not None
        }
        optimizer.clip()
        optimizer.step(rate=1e-3)
        pipeline.score([first])
        return sums.loss / sums.weight, gradients

    with pipeline.running(own_batches(drafter, plan), steps=10**6):
        yield step


def gap(ours: Tensor, reference: Tensor, limit: float, what: str) -> float:
    found = float((ours.float() - reference).norm() / reference.norm())
    if not found <= limit:
        raise CheckFailed(f"{what}: off by {found:.1e} of its norm, over the limit of {limit:.0e}")
    return found


@dataclass(frozen=True)
class Trace:
    """What a short run did. On random tokens the losses alone would hide a wrong gradient."""

    losses: Tensor
    first: dict[str, Tensor]
    last: dict[str, Tensor]
    """The last step's gradients, which are right only if the updates have reached every thread."""

    @staticmethod
    def of(step: Step, steps: int) -> "Trace":
        losses, gradients = zip(*(step() for _ in range(steps)), strict=True)
        return Trace(torch.tensor(losses), gradients[0], gradients[-1])

    def beside(self, reference: "Trace", what: str, *, same_kernels: bool) -> str:
        """Describe the gaps, or raise CheckFailed. Other kernels round differently in bf16."""
        limit = 0.01 if same_kernels else 0.1
        first = max(
            gap(self.first[name], x, limit, f"{what}, the first gradient of {name}")
            for name, x in reference.first.items()
        )
        ours, theirs = (
            torch.cat([x.flatten() for x in t.last.values()]) for t in (self, reference)
        )
        last = gap(ours, theirs, 0.2, f"{what}, the last gradient")
        losses = gap(self.losses, reference.losses, 0.01, f"{what}, the loss")
        return f"{what}: losses {losses:.1e}, first gradients {first:.1e}, last gradient {last:.1e}"

    def equals(self, other: "Trace") -> bool:
        same_gradients = all(x.equal(other.last[name]) for name, x in self.last.items())
        return same_gradients and self.losses.equal(other.losses)


def trace(setup: Setup, plan: Plan) -> Trace:
    with training(setup.small, plan) as step:
        return Trace.of(step, setup.steps)
