"""Ranks on real Gloo over loopback, each a process with a log of its own.

They are forked from one that has done the imports, which torchrun would repeat for each.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import torch

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "pytest",
        "trainer.commands.train",
        "tests.trainer.tiny",
        "transformers.models.llama.modeling_llama",
    ]
)


@dataclass
class Ending:
    code: int | None
    """None for a rank that was still there, and was killed."""
    log: str


def _rank(environment, log, arguments, fault):
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.set_num_threads(1)
    if fault:
        fault()
    sys.argv = ["trainer", *arguments]
    runpy.run_module("trainer", run_name="__main__")


def new_store():
    """As under torchrun, it is not a rank's."""
    return torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def run(job, ranks, *, node_size=1, faults=None, stuck=(), store=None, **changes):
    """`ranks` holds each rank's own settings, and `faults` what some of them call first.

    The ranks in `stuck` are not waited for.
    """
    store = store or new_store()
    folder = Path(mkdtemp(prefix="logs", dir=job.output.parent))
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"WORLD_SIZE": len(ranks), "LOCAL_WORLD_SIZE": node_size}
    logs, processes = [folder / str(rank) for rank in range(len(ranks))], []
    try:
        for rank, (own, log) in enumerate(zip(ranks, logs, strict=True)):
            log.touch()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank % node_size}
            environment = {name: str(value) for name, value in variables.items()}
            work = environment, log, job.arguments(**changes | own), (faults or {}).get(rank)
            process = _FORKS.Process(target=_rank, args=work)
            process.start()
            processes.append(process)
        deadline = time.monotonic() + 120
        for rank, process in enumerate(processes):
            process.join(0 if rank in stuck else max(0, deadline - time.monotonic()))
        return [Ending(p.exitcode, log.read_text()) for p, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def train(job, ranks, **options):
    """A run that must succeed. Returns its logs."""
    endings = run(job, ranks, **options)
    assert [ending.code for ending in endings] == [0] * len(ranks), endings
    return [ending.log for ending in endings]


def disks(job, names):
    """One rank for each letter, with an output folder of that name."""
    return [{"output": job.output.with_name(name)} for name in names]
