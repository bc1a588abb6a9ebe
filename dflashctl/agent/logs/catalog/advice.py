"""The next step after an error, where its message allows a better one than its row has."""

from __future__ import annotations

import re
import shlex

_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
# The package of each well-known module. No other is guessed, since it could be a stranger's.
_PACKAGES = {name: name for name in ("numpy", "safetensors", "torch", "transformers")} | {
    "yaml": "pyyaml"
}
_AMOUNT = r"(\d+(?:\.\d+)?) ([KMG]i)B"
_MIB = {"Ki": 1 / 1024, "Mi": 1, "Gi": 1024}
_NOTABLE_MIB = 1024


def specific_advice(kind: str | None, message: str, python: str) -> str | None:
    if kind == "cuda-oom":
        return _memory_advice(message)
    if kind != "missing-module" or not (missing := _MISSING_MODULE.search(message)):
        return None
    install = f"{shlex.quote(python)} -m pip install"
    if package := _PACKAGES.get(missing[1]):
        return f"install it on the host with: {install} {package}"
    return f"add it to `files` if it is yours, or else run on the host: {install} PACKAGE"


def _memory_advice(message: str) -> str | None:
    def amounts(pattern: str) -> list[float]:
        return [float(number) * _MIB[unit] for number, unit in re.findall(pattern, message)]

    processes = amounts(rf"Process \d+ has {_AMOUNT} memory in use")
    # In a container torch does not know its own pid, and lists itself among the others.
    if processes and "this process has" not in message:
        own = sum(amounts(rf"allocated memory {_AMOUNT} is allocated"))
        processes.remove(min(processes, key=lambda used: abs(used - own)))
    if sum(processes) >= _NOTABLE_MIB:
        return (
            f"other processes hold {sum(processes) / 1024:.1f} GiB of this GPU: "
            "find them with `dflashctl gpus`, and free it"
        )
    unused = sum(amounts(rf"{_AMOUNT} is reserved by PyTorch but unallocated"))
    if unused >= max([_NOTABLE_MIB, *amounts(rf"Tried to allocate {_AMOUNT}")]):
        return (
            f"{unused / 1024:.1f} GiB is reserved but unallocated: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or lower the token budget"
        )
    return None
