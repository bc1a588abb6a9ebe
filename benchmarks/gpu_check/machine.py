"""Prints what the runner must know of this machine, as JSON. Exits 1 without a GPU."""

import json
import os
import platform
import shutil
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

import torch

_GIB = 2**30
_PACKAGES = "transformers", "triton", "specforge"


def _compiler() -> str:
    """Triton builds a small C module before it launches its first kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"C compiler: {compiler}"
    return "warning: Triton needs gcc and Python.h; install gcc and python3-dev"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device")
    import transformers  # noqa: F401 - if it is missing, say so once and not in every check

    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    free = torch.cuda.mem_get_info(0)[0] / _GIB
    versions = [f"{d.name} {d.version}" for name in _PACKAGES for d in distributions(name=name)]
    lines = [
        f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / _GIB:.1f} GiB"
        for device, gpu in ((d, torch.cuda.get_device_properties(d)) for d in devices)
    ]
    lines[0] += f", of which {free:.1f} are free"
    torch_version = f"torch {torch.__version__} for CUDA {torch.version.cuda}"
    lines += [", ".join([f"Python {platform.python_version()}", torch_version, *versions])]
    print(json.dumps({"devices": devices, "free_gib": free, "lines": [*lines, _compiler()]}))


if __name__ == "__main__":
    main()
