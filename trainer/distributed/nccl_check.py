"""Trying NCCL under a deadline, before a run relies on it.

Nothing can cancel an NCCL call that hangs. So each rank tries it in a child process, which it can
kill. The children run `nccl_pattern` with each other, and the ranks compare how they ended.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import torch

from trainer.utils import log
from trainer.utils.errors import InputError

_COMMAND = sys.executable, "-m", "trainer.distributed.nccl_pattern"
_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
_POLL_SECONDS = 0.2
_KILL_SECONDS = 10
_CURE = "turn off PCIe ACS on the host, or boot it with iommu=pt"
_DEBUG = "NCCL_DEBUG=INFO shows more; between nodes, check NCCL_SOCKET_IFNAME and the firewall"
_PASSED = ""

Gather = Callable[[Any], list[Any]]
"""Returns every rank's value."""


def nccl_works(gather: Gather, device: torch.device, seconds: float, *, required: bool) -> bool:
    """Return the same answer on every rank. This may set NCCL_P2P_DISABLE, to make it work."""
    log.notice(f"sending a test pattern through NCCL, for at most {seconds:g} s")
    if not (fault := _try(gather, device, seconds, {})):
        return True
    cause = f"NCCL did not deliver a test pattern: {fault}"
    if required:
        raise InputError(
            cause,
            f"set NCCL_P2P_DISABLE=1; or {_CURE}; or leave --backend out, to use what works\n"
            f"  {_DEBUG}",
        )
    log.notice(f"warning: {cause}")
    if not all(gather(_NO_P2P.items() <= os.environ.items())):
        if not (fault := _try(gather, device, seconds, _NO_P2P)):
            os.environ.update(_NO_P2P)
            log.notice(
                "warning: going on with NCCL_P2P_DISABLE=1, which works, but is slower\n"
                f"  for direct copies, {_CURE}; to skip this wait, set the variable yourself"
            )
            return True
        log.notice(f"warning: nor did it with NCCL_P2P_DISABLE=1: {fault}")
    log.notice(
        "warning: going on with Gloo, which is slower; --backend gloo skips this wait\n"
        f"  for NCCL, {_CURE}; {_DEBUG}"
    )
    return False


def _try(gather: Gather, device: torch.device, seconds: float, more: Mapping[str, str]) -> str:
    """Return what went wrong, or an empty string. `more` adds to the children's environment."""
    with _child(gather(secrets.token_hex(8))[0], device, more) as ending:
        deadline = monotonic() + seconds
        while True:
            endings, late = zip(*gather([ending(), monotonic() > deadline]), strict=True)
            if all(text == _PASSED for text in endings):
                return _PASSED
            if any(endings):
                # Look once more: the first failure seen may only be the echo of another rank's.
                return _describe(gather(ending()))
            if any(late):
                return f"it hung for {seconds:g} s"


def _describe(endings: list[str | None]) -> str:
    first_rank = {text: endings.index(text) for text in endings if text}
    return "; ".join([f"on rank {rank}, {text}" for text, rank in first_rank.items()][:3])


@contextmanager
def _child(
    name: str, device: torch.device, more: Mapping[str, str]
) -> Iterator[Callable[[], str | None]]:
    """Yield a function that waits a moment, and returns how the child ended, if it has."""
    # The children meet in the ranks' store, which none of them must try to serve.
    own = {"TORCHELASTIC_USE_AGENT_STORE": "True", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as errors:
        # The child ends when its input closes, so it cannot outlive this process.
        child = subprocess.Popen(
            [*_COMMAND, name, str(device)],
            stdin=subprocess.PIPE,
            stderr=errors,
            env={**os.environ, **own, **more},
        )

        def ending() -> str | None:
            try:
                code = child.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                return None
            if code <= 0:
                return f"it died of signal {-code}" if code else _PASSED
            errors.seek(0)
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            return last_line[:300] or f"it exited with {code}"

        try:
            yield ending
        finally:
            child.kill()
            # A process that is stuck in the GPU's driver may never end.
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_KILL_SECONDS)
