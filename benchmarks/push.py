"""`push` beside `tar` through `ssh` and `pct exec`: `python -m benchmarks.push [PART...]`.

It needs root, a loop device and 3 GB of free disk. docs/data.md has the method and the results.
"""

import importlib
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import yaml

from benchmarks.distant_rig import DistantRig, distant_rig

MAPPED_ROOT = importlib.import_module("tests.rig.proxmox").MAPPED_ROOT
MAX_RATIO, MAX_MEGABYTES = 1.2, 150


class Sample(NamedTuple):
    seconds: float
    cpu: float  # of everything in the rig: both ends, ssh, sshd and the delaying proxy
    laptop: float  # the peak RSS in MB
    agent: float


def gigabyte(folder: Path) -> int:
    """Random bytes, which compress as little as weights do. Return the number of rounds."""
    draw = random.Random(0)
    with (folder / "big").open("wb") as file:
        file.writelines(draw.randbytes(1_000_000) for _ in range(1000))
    return 1


def small(folder: Path) -> int:
    """10,000 files of 1 to 7 kB, in folders of a hundred."""
    draw = random.Random(0)
    for number in range(10_000):
        path = folder / f"{number // 100}/{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(draw.randbytes(draw.randrange(1000, 7000)))
    return 5


def add_disk(rig: DistantRig) -> Path:
    """Give the container an ext4 image, as Proxmox does. It also goes away in one step."""
    pve, image, disk = rig.lab.pve, rig.lab.folder / "disk.img", rig.lab.folder / "disk"
    pve.run("mkfs.ext4", "-q", "-E", f"root_owner={MAPPED_ROOT}:{MAPPED_ROOT}", image, "4G")
    pve.run("mount", "-o", "loop,X-mount.mkdir", image, disk)
    pve.bind(disk, "/workspace")
    return Path(pve.proc.parent, disk.relative_to("/"))


def measure(rig: DistantRig, argv: list[str]) -> Sample:
    rig.lab.pve.run("sync", "-f", rig.lab.folder / "disk")
    peaks, done = [0.0], threading.Event()

    def watch_agent() -> None:
        while not done.wait(0.1):
            for process in rig.lab.pve.proc.glob("[0-9]*"):
                with suppress(OSError, IndexError):
                    if (process / "cmdline").read_bytes().startswith(b"python3\0-I\0"):
                        status = (process / "status").read_text()
                        peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6)

    watcher = threading.Thread(target=watch_agent)
    watcher.start()
    before = cpu_seconds(rig)
    try:
        cost = rig.time(argv)
    finally:
        done.set()
        watcher.join()
    time.sleep(0.2)  # until the host's processes have been reaped
    return Sample(cost.seconds, cpu_seconds(rig) - before, cost.megabytes, max(peaks))


def cpu_seconds(rig: DistantRig) -> float:
    """Sum the time of the rig's processes, of those that they have reaped, and of our own."""
    ticks = 0
    for file in rig.lab.pve.proc.glob("[0-9]*/stat"):
        with suppress(OSError):
            ticks += sum(map(int, file.read_text().rpartition(")")[2].split()[11:15]))
    ours = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") + ours.children_user + ours.children_system


def compare(rig: DistantRig, disk: Path, name: str) -> bool:
    (source := disk / name).mkdir()
    rounds = PARTS[name](source)
    time.sleep(2)  # `push` does not trust the dates of newer files
    unpack = "tar x --no-same-owner -C /workspace/{to}"
    tar = f"tar c -C ../disk {name} | ssh pve pct exec 200 -- {unpack}"
    contenders = {
        "tar": ["bash", "-eo", "pipefail", "-c", tar],
        "push": [*rig.cli, "push", f"../disk/{name}", "--to", "{to}", "-H", "openssh"],
        "fabric": [*rig.cli, "push", f"../disk/{name}", "--to", "{to}", "-H", "fabric"],
    }
    samples: dict[str, list[Sample]] = {way: [] for way in [*contenders, "rerun"]}
    for number in range(rounds):
        for way, argv in contenders.items():
            # Files are removed only at the end: ext4 is slow to reuse inodes that were just freed.
            (copy := disk / f"{name}-{way}-{number}").mkdir()
            os.chown(copy, MAPPED_ROOT, MAPPED_ROOT)
            run = partial(measure, rig, [word.format(to=copy.name) for word in argv])
            samples[way].append(run())
            if way == "push":
                samples["rerun"].append(run())
            subprocess.run(["diff", "-r", source, copy / name], check=True)
            if rounds == 1:
                shutil.rmtree(copy)
    results = {way: Sample(*map(median, zip(*some, strict=True))) for way, some in samples.items()}
    print(f"{name:10} seconds  ratio  CPU s  laptop MB  agent MB")
    for way, one in results.items():
        ratio = one.seconds / results["tar"].seconds
        memory = "" if way == "tar" else f"{one.laptop:11.0f}{one.agent:10.0f}"
        print(f"  {way:8}{one.seconds:8.2f}{ratio:7.2f}{one.cpu:7.2f}{memory}", flush=True)
    peak = max(max(one.laptop, one.agent) for some in samples.values() for one in some)
    return results["push"].seconds <= MAX_RATIO * results["tar"].seconds and peak < MAX_MEGABYTES


PARTS = {"small": small, "gigabyte": gigabyte}


def main() -> None:
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"error: there is no part {min(unknown)}; the parts are {', '.join(PARTS)}")
    with distant_rig() as rig:
        disk = add_disk(rig)
        hosts = {way: {"transport": way} for way in ("openssh", "fabric")}
        settings = {"ssh": "pve", "container": 200, "hosts": hosts}
        (rig.project / "hosts.yaml").write_text(yaml.safe_dump(settings))
        for _ in range(2):  # open the connection, and cache the agent's bytecode
            rig.ours("push", "hosts.yaml", "-H", "openssh")
        missed = [name for name in sys.argv[1:] or PARTS if not compare(rig, disk, name)]
    if missed:
        sys.exit(f"missed the target of {MAX_RATIO} and {MAX_MEGABYTES} MB: {', '.join(missed)}")


if __name__ == "__main__":
    main()
