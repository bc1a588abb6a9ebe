"""Other choices of devices than the recipes make, at a small size."""

from dataclasses import replace

import pytest

from tests.cuda.observed import UNCOMPILED, observe, small_job
from tests.mock_cuda.counters import HOST
from tests.mock_cuda.job import RANK_3_OF_8
from trainer.config.rank_env import RankEnv
from trainer.training import replica
from trainer.tuned.parts import GRAPHS

pytestmark = pytest.mark.xdist_group("rtx6000")


def assert_sound(run):
    assert (run.races, run.wrong_gpu, run.bad_captures, run.late_compiles) == ([], [], [], [])


def between_gpus(run):
    return {(a, b) for a, b in run.routes if a != b and HOST not in (a, b)}


@pytest.mark.parametrize(
    ("targets", "drafters"),
    [
        ("cuda:0,cuda:1", "cuda:2,cuda:3"),
        ("cuda:0,cuda:1", "cuda:1,cuda:0"),
        ("cuda:0,cuda:0", "cuda:0,cuda:0,cuda:1"),
    ],
)
@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
def test_threads_exchange_without_a_race(targets, drafters, staged):
    job = small_job(targets, drafters, UNCOMPILED, batches_per_step=6)
    job.change_plan(staged_routes=frozenset(job.plan.gpu_pairs if staged else ()))
    run = observe(job)
    assert_sound(run)
    tested = {(source.index, destination.index) for source, destination in job.plan.gpu_pairs}
    assert bool(between_gpus(run)) != staged
    assert between_gpus(run) <= tested


def test_target_threads_share_a_cuda_graph_and_each_drafter_has_its_own(monkeypatch):
    monkeypatch.setattr(replica, "sdpa", replica.dense)
    tuning = replace(UNCOMPILED, parts=UNCOMPILED.parts | GRAPHS)
    job = small_job("cuda:1,cuda:1", "cuda:2,cuda:2,cuda:3", tuning, batches_per_step=7)
    run = observe(job)
    assert_sound(run)
    assert any("flash_fwd" in name for name in run.replayed)
    for each in job.pipeline._replicas:
        each.zero_grad()
        norms = [weight for weight in each.drafter.parameters() if weight.ndim == 1]
        assert all(weight.grad is each._captured_gradients[weight] for weight in norms)


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("drafters", ["cuda:0", "cuda:0,cuda:1"])
def test_ranks_exchange_without_a_race(drafters, sharded):
    two_gpus_each = RankEnv(RANK_3_OF_8.rank, RANK_3_OF_8.size, 3, 4)
    flags = {"batches_per_step": 32, "shard_optimizer": sharded}
    run = observe(small_job("cuda:1", drafters, UNCOMPILED, two_gpus_each, **flags))
    assert_sound(run)
    assert any(name.startswith("c10d.") for name in run.kernels)


def test_fp32_drafters_spread_their_weights_over_the_gpus():
    job = small_job("cuda:2", "cuda:0,cuda:1", dtype="float32")
    assert_sound(observe(job))
    assert {weight.device.index for weight in job.drafter.parameters()} == {0, 1}


@pytest.mark.parametrize(
    ("targets", "drafters"),
    [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cpu,cuda:1", "cuda:0,cpu"), ("cuda:1", "cpu,cuda:0")],
)
def test_cpus_and_gpus_mix(targets, drafters):
    run = observe(small_job(targets, drafters))
    assert_sound(run)
    assert run.kernels
