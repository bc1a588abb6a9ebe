"""The test rig, with a 40 ms round trip and 0.5 s added to each pct call. It needs root."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROUND_TRIP = 0.040
PCT_SECONDS = 0.5
PORT = 2223

_RIG = Path(__file__).parents[1] / "tests/rig"


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process


class DistantRig:
    def __init__(self, lab: Any) -> None:
        self.lab, self.project = lab, Path(lab.project)
        self.cli = [str(Path(sys.executable).with_name("dflashctl"))]
        pct = lab.folder / "sbin/pct"
        pct.rename(pct.with_name("pct-at-once"))
        pct.write_text(f'#!/bin/sh\nsleep {PCT_SECONDS}\nexec {pct}-at-once "$@"\n')
        pct.chmod(0o755)
        ssh = lab.pve.ssh
        (ssh / "known_hosts").write_text(f"[127.0.0.1]:{PORT} {lab.pve.host_key}\n")
        (ssh / "config").write_text(
            f"Host pve*\n HostName 127.0.0.1\n Port {PORT}\n User root\n IdentityFile ~/.ssh/key\n"
        )
        sshd_port = importlib.import_module("tests.rig.proxmox").PORT
        proxy = [sys.executable, str(_RIG / "delay.py"), str(PORT), str(sshd_port), str(ROUND_TRIP)]
        # It lives in the rig's namespaces, and ends with them.
        self._proxy = subprocess.Popen([*lab.pve.on_host(), *proxy], stdout=subprocess.PIPE)
        assert self._proxy.stdout
        self._proxy.stdout.readline()

    def time(self, argv: Sequence[str | Path]) -> Cost:
        """A whole process on the laptop, from its start to its exit."""
        with tempfile.TemporaryFile() as output:
            began = time.perf_counter()
            process = subprocess.Popen(
                [*self.lab.pve.on_host(self.project), *argv],
                env=self.lab.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - began, status
            if status:
                output.seek(0)
                sys.exit(f"{argv} failed:\n{output.read().decode(errors='replace')}")
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)

    def ours(self, *arguments: str) -> float:
        return self.time([*self.cli, *arguments]).seconds

    def typed(self, line: str) -> float:
        return self.time(["bash", "-ec", line]).seconds

    def go_cold(self) -> None:
        """Close the connections that linger."""
        for socket in Path(self.lab.env["TMPDIR"]).glob("dflashctl-0/*"):
            self.time(["ssh", "-S", socket, "-O", "exit", "pve"])


@contextmanager
def distant_rig() -> Iterator[DistantRig]:
    if lacking := importlib.import_module("tests.rig.proxmox").missing_for_rig():
        sys.exit(f"error: {lacking}; scripts/test installs it")
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    lab = importlib.import_module("tests.rig.lab").Lab("container-openssh", folder)
    try:
        yield DistantRig(lab)
    finally:
        lab.close()
        shutil.rmtree(folder)


def in_turn(rounds: int, **contenders: Callable[[], float]) -> dict[str, float]:
    """The median seconds of each. They take turns, so a busy moment weighs on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(contender())
    return {name: median(seconds) for name, seconds in times.items()}
