"""Two ranks beside one process. Run as a module, this is one of the ranks."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu_check.check import ROOT, CheckFailed, Setup
from benchmarks.gpu_check.training import Trace, checked, gap, plan_for, trace, training
from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.distributed.collectives import joined


def two_ranks_follow_one_process(setup: Setup) -> Iterator[str]:
    """NCCL refuses two ranks on one GPU, so there this tests the way from its check to Gloo."""
    order = setup.folder / "ranks.pickle"
    order.write_bytes(pickle.dumps(setup))
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, order],
            cwd=ROOT,
            env=os.environ | env | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    with ThreadPoolExecutor() as pool:
        try:
            if any(done.result() for done in as_completed(pool.submit(r.wait) for r in ranks)):
                raise CheckFailed("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()
    backend, tuning, (whole, sharded) = pickle.loads(order.with_suffix(".result").read_bytes())
    alone = trace(setup, replace(plan_for(setup.small, setup.devices[:1]), tuning=tuning))
    yield whole.beside(alone, f"on {backend}, beside one process", same_kernels=True)
    # A rank holds only its part of a sharded gradient, so the losses must tell.
    found = gap(sharded.losses, whole.losses, 1e-3, "with a sharded optimizer, the loss")
    yield f"with a sharded optimizer: losses {found:.1e}"
    if len(setup.devices) > 1 and backend != "nccl":
        raise CheckFailed("NCCL does not work between the first two GPUs")


def _run_as_rank(order: Path) -> None:
    setup, rank_env = pickle.loads(order.read_bytes()), RankEnv.of_environment()
    device, traces = setup.devices[rank_env.rank % len(setup.devices)], []
    plan = plan_for(setup.small, [device], [device] * 2, rank_env)
    with joined(rank_env, Settings()) as ranks:
        backend = ranks.choose_backend(plan.drafter_devices[0], None)
        plan = checked(setup.small, plan)
        for sharded in (False, True):
            with training(setup.small, plan, ranks, sharded=sharded) as step:
                traces.append(Trace.of(step, setup.steps))
    if rank_env.rank == 0:
        order.with_suffix(".result").write_bytes(pickle.dumps((backend, plan.tuning, traces)))


if __name__ == "__main__":
    _run_as_rank(Path(sys.argv[1]))
