"""Find NVIDIA's kernel module and libcuda by reading files, without loading either."""

from __future__ import annotations

import glob
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..common.errors import ProbeFailed
from ..common.files import read_text
from ..common.host_facts import Driver, Library
from .subprocesses import run

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_LIBRARY = "libcuda.so.1"
_VERSION = r"\d{3,}\.\d+(?:\.\d+)?"


def read_driver() -> Driver:
    """Describe the kernel module. In a container, that is the Proxmox host's module."""
    version = re.search(
        rf"NVRM version:.*?\s({_VERSION})\s", read_text("/proc/driver/nvidia/version")
    )
    gpus = [
        device
        for device in glob.glob("/sys/bus/pci/devices/*")
        if read_text(f"{device}/vendor").startswith(_NVIDIA)
        and read_text(f"{device}/class").startswith(_DISPLAY_CLASS)
    ]
    return {
        "version": version[1] if version else None,
        "gpus_on_bus": len(gpus),
        "has_devices": any(path.is_char_device() for path in Path("/dev").glob("nvidia[0-9]*")),
    }


def find_library(env: dict[str, str], timeout: float) -> Library | None:
    """Return the libcuda that the dynamic loader would pick, without loading it."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [f"{folder}/{_LIBRARY}" for folder in folders]
    if ldconfig := shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin"):
        with suppress(ProbeFailed):
            cache = run([ldconfig, "-p"], env, timeout)
            paths += re.findall(rf"{re.escape(_LIBRARY)} \([^)]*64[^)]*\) => (.+)", cache)
    usual = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib")
    paths += [f"{folder}/{_LIBRARY}" for folder in usual]
    for path in map(os.path.realpath, filter(os.path.isfile, paths)):
        version = re.search(rf"\.so\.({_VERSION})$", path)
        return {"path": path, "version": version[1] if version else None}
    return None
