"""A process that has no peers, and the end of a group."""

import copy
import os
import subprocess
import sys

import torch

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks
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


def test_no_thread_of_gloo_outlives_the_ranks():
    """One that drops a tensor while Python exits aborts the process, after a run that succeeded."""
    program = """
import weakref, torch
from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.distributed.collectives import joined

with joined(RankEnv.of_environment(), Settings()):
    group = weakref.ref(torch.distributed.group.WORLD)
    import torch._dynamo
assert group() is None
"""
    store = forked_ranks.new_store()
    env = os.environ | forked_ranks.LOOPBACK | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", program]
    ranks = [subprocess.Popen(command, cwd=tiny.ROOT, env=env | {"RANK": n}) for n in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
