"""The child process of `nccl_check`: it sends test patterns through each collective of a run.

If one fails, it exits 1, and the last line of its stderr says why.
"""

import os
import sys
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.distributed.collectives import Ranks

# In floats. NCCL sends small, middling and large buffers by different protocols.
_LENGTHS = (1, 2**16, 2**23)
# A prime, so that a misplaced chunk shows. It is small enough for sums in fp32 to be exact.
_PERIOD = 251
_DOING = "sending a test pattern"


def _exchange(ranks: Ranks, device: torch.device, length: int) -> Iterator[tuple[str, bool]]:
    """Yield the name of each collective, and whether it gave the right values."""
    size, rank = ranks.size, ranks.rank
    base = (torch.arange(max(1, length // size) * size) % _PERIOD + 1).float()
    total = base * size + sum(range(size))

    def sent() -> Tensor:
        return (base + rank).to(device)

    ranks.finish(ranks.start_all_reduce(whole := sent(), _DOING))
    yield "an all-reduce", whole.cpu().equal(total)
    part = sent().chunk(size)[rank]
    ranks.finish(ranks.start_reduce_scatter(part, sent(), _DOING))
    yield "a reduce-scatter", part.cpu().equal(total.chunk(size)[rank])
    ranks.finish(ranks.start_all_gather(whole := sent(), part, _DOING))
    yield "an all-gather", whole.cpu().equal(total)
    ranks.broadcast(whole := sent(), size - 1, _DOING)
    yield "a broadcast", whole.cpu().equal(base + size - 1)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _fail(cause: str) -> None:
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)  # An orderly exit would wait for NCCL.


def main(name: str, device: torch.device) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        ranks = Ranks(RankEnv.of_environment())
        ranks.join(Settings(), name)
        ranks.open_nccl(device)
        for length in _LENGTHS:
            for collective, is_right in _exchange(ranks, device, length):
                if not is_right:
                    _fail(f"{collective} gave wrong values")
        ranks.leave()
    except Exception as error:  # noqa: BLE001 - the parent reports it
        _fail(getattr(error, "cause", None) or str(error) or repr(error))
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], torch.device(sys.argv[2]))
