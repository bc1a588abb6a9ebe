"""The check of NCCL with Gloo in its place, and with a fault in rank 1's child.

    faulty_nccl FOLDER FAULT FAULT_WITHOUT_P2P [NAME DEVICE]

With the last two arguments this is a child, and otherwise a rank.
"""

import math
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.distributed import collectives, nccl_check, nccl_pattern
from trainer.utils.errors import InputError

folder, faults = Path(sys.argv[1]), sys.argv[2:4]
hanging = folder / "hanging"
new_group, broadcast = dist.new_group, dist.broadcast
dist.new_group = lambda backend, **options: new_group(backend="gloo", **options)


def hang(*_):
    (folder / "pid").write_text(str(os.getpid()))
    (folder / "pid").rename(hanging)
    threading.Event().wait()


def spoil_the_last_value(tensor, *arguments):
    broadcast(tensor, *arguments)
    if len(tensor) > 1000:
        tensor[-1] = 0


def child(name, device):
    if os.environ["RANK"] == "1":
        dist.broadcast = {
            "none": broadcast,
            "hang": hang,
            "crash": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
            "wrong": spoil_the_last_value,
        }[faults["NCCL_P2P_DISABLE" in os.environ]]
    nccl_pattern.main(name, torch.device(device))


def clock():
    """The deadline passes when a child hangs, on its rank alone, and never otherwise."""
    if os.environ["RANK"] == "0" or not hanging.exists():
        return 0
    if os.environ.get("KILL_THE_RANK"):
        os.kill(os.getpid(), signal.SIGKILL)
    hanging.rename(folder / "hung")
    return math.inf


def rank():
    collectives._has_nccl = lambda _: True
    nccl_check._COMMAND = sys.executable, __file__, *sys.argv[1:]
    nccl_check.monotonic = clock
    with collectives.joined(RankEnv.of_environment(), Settings()) as ranks:
        try:
            backend = ranks.choose_backend(torch.device("cpu"), os.environ.get("BACKEND"))
        except InputError as error:
            print(error)
        else:
            numbers = ranks.all_gather([ranks.rank], "testing")
            print(backend, os.environ.get("NCCL_P2P_DISABLE"), numbers)


child(*sys.argv[4:]) if sys.argv[4:] else rank()
