"""A training run on the mock: the steps of `train`, without its files and its self-check."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.mock_cuda import qwen3
from trainer import fx_patch
from trainer.commands.bench import random_documents
from trainer.config.rank_env import RankEnv
from trainer.config.recipe import read_recipe
from trainer.config.settings import Settings
from trainer.data.packing import batches, every_anchor
from trainer.devices import assign_gpus
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.optimizer import Optimizer
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan

EXAMPLES = Path(__file__).parents[2] / "examples"
RANK_3_OF_8 = RankEnv(3, 8, 3, 8)


def recipe(name: str, **flags: Any) -> Settings:
    return Settings(**read_recipe(EXAMPLES / f"{name}.yaml") | flags)


class Job:
    """Replace `plan` before `warm_up` to stand for the result of a self-check."""

    def __init__(
        self,
        settings: Settings,
        rank_env: RankEnv | None = None,
        sizes: dict[str, Any] = qwen3.QWEN3_8B,
    ) -> None:
        fx_patch.install()
        self.ranks = Ranks(rank_env)
        self.settings = assign_gpus(settings, self.ranks.rank_env)
        self.plan = plan = Plan.of(self.settings, self.ranks.rank_env)
        self.gpus = sorted({device.index for device in plan.devices if device.type == "cuda"})
        if self.ranks.has_peers:
            self._join_imaginary_peers()
        self.model = qwen3.target(sizes, plan.dtype)
        self.drafter = plan.distribute(qwen3.drafter(settings, sizes))
        self.optimizer: Optimizer | ShardedOptimizer
        if settings.shard_optimizer and self.ranks.has_peers:
            self.optimizer = ShardedOptimizer(self.drafter, self.ranks, None, None)
        else:
            self.optimizer = Optimizer(self.drafter)
        self.documents = random_documents(self.drafter, plan)
        self.batches = batches(self.documents, plan.shape, seed=0, cursor=0)

    def _join_imaginary_peers(self) -> None:
        """torch's fake process group takes NCCL's place. Its collectives return at once."""
        ranks, device = self.ranks, self.plan.drafter_devices[0]
        if not dist.is_initialized():
            dist.init_process_group(
                "fake", store=FakeStore(), rank=ranks.rank, world_size=ranks.size
            )
        ranks.set_timeout(self.settings.start_timeout, "--start-timeout")
        ranks.choose_backend(device, "gloo")
        ranks._device = device

    def change_plan(self, **fields: Any) -> None:
        self.plan = replace(self.plan, **fields)

    def warm_up(self) -> None:
        self.pipeline = Pipeline(self.model, self.drafter, self.plan)
        self.pipeline.warm_up(next(self.batches))
        self.pipeline.connect(self.ranks, sharded=self.settings.shard_optimizer)

    @contextmanager
    def running(self, steps: int) -> Iterator[None]:
        with self.pipeline.running(self.batches, steps):
            yield

    def step(self) -> None:
        """Make the calls of `Loop._update`."""
        self.pipeline.clock()
        self.pipeline.step()
        self.optimizer.clip()
        self.ranks.all_gather([True], "checking that the loss is finite")
        self.optimizer.step(1e-5)
        self.pipeline.clock()

    def validate(self) -> None:
        """Score a full group of documents, and a short one with fewer anchors than a batch has."""
        for documents in (self.documents, qwen3.documents(20, 20, count=1)):
            self.pipeline.score(next(every_anchor(documents, self.plan.shape)))


@contextmanager
def plausible_nonzero() -> Iterator[None]:
    """SDPA's strips ask how many keys they see. The mock would answer a billion, and this half."""
    nonzero = torch.Tensor.nonzero

    def half(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(x.numel() // 2, x.ndim, dtype=torch.long) if x.is_cuda else nonzero(x)

    with patch.object(torch.Tensor, "nonzero", half):
        yield
