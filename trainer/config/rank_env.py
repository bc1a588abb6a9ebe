"""This process's rank, read from torchrun's environment variables. Imports no torch."""

import os
from dataclasses import dataclass

from trainer.utils.errors import InputError

_ADVICE = "start the trainer with torchrun, which sets it, or unset RANK to train in one process"


@dataclass(frozen=True)
class RankEnv:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """The rank's index among those on this node."""
    local_size: int = 1
    restarts: str = "0"
    """How often this node's torchrun has restarted its ranks."""

    @staticmethod
    def of_environment() -> "RankEnv":
        if not os.environ.get("RANK") or os.environ.get("WORLD_SIZE", "") in ("", "1"):
            return RankEnv()
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if not os.environ.get(name):
                raise InputError(f"RANK and WORLD_SIZE are set, but {name} is not", _ADVICE)
        return RankEnv(
            *_pair("RANK", "WORLD_SIZE"),
            *_pair("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
            os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        )

    def takes(self, number: int, per_step: int) -> bool:
        """Whether this rank handles batch `number` of the stream that all ranks share."""
        return number % per_step % self.size == self.rank

    def share_of(self, per_step: int) -> int:
        return len(range(self.rank, per_step, self.size))


def _pair(index_name: str, count_name: str) -> tuple[int, int]:
    index, count = os.environ.get(index_name, "0"), os.environ.get(count_name, "1")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise InputError(f"{index_name}={index} does not fit {count_name}={count}", _ADVICE)
    return int(index), int(count)
