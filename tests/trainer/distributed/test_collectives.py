"""A process that has no peers."""

import copy

import torch

from tests.trainer import tiny
from trainer.config.rank_env import RankEnv
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.optimizer import Optimizer


def test_subclasses_and_copies_keep_their_class():
    class Named(Ranks):
        def __init__(self, name):
            super().__init__()
            self.name = name

    assert (Named("a").name, Named("a").all_gather([2], "testing")) == ("a", [[2]])
    assert copy.copy(Ranks(RankEnv(0, 2))).has_peers


def test_a_collective_fills_its_result():
    ranks, own, (summed, gathered) = Ranks(), torch.arange(3.0), torch.zeros(2, 3)
    ranks.finish(ranks.start_reduce_scatter(summed, own, "testing"))
    ranks.finish(ranks.start_all_gather(gathered, own, "testing"))
    assert summed.tolist() == gathered.tolist() == [0, 1, 2]


def test_empty_bytes_stay_empty():
    assert Ranks().broadcast_bytes(b"", 0, "testing") == b""


def test_one_shard_is_the_whole_optimizer(llama):
    _, plain = tiny.target_and_drafter(llama)
    sharded = copy.deepcopy(plain)
    for weight in (*plain.parameters(), *sharded.parameters()):
        weight.grad = weight.detach().clone()
    for optimizer in (Optimizer(plain), ShardedOptimizer(sharded, Ranks(), None, None)):
        optimizer.clip()
        optimizer.step(0.1)
    torch.testing.assert_close(sharded.state_dict(), plain.state_dict())
