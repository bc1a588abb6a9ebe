"""Tell the files that Inductor and Triton write from anything else in the same folder.

TORCHINDUCTOR_CACHE_DIR may name a folder that also holds models or checkpoints. So a file counts as
the compiler's only if its whole path fits the compiler's layout, with the hash that names it.
"""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_KEY = "[a-z2-7]{51,52}"  # Inductor's hashes are in base32, some after a letter for their kind
_SHARD = "[a-z2-7]{2}"
_SHA256 = "[0-9a-f]{64}"
_DRAFT = r"\.\d+\.\d+\.tmp"  # what a compile leaves when it is killed in the middle of a write
_COMPILED = rf"{_KEY}(\.\w+)*\.(py|cpp|h|gch|pch|o|so|cu|cubin|ptx|txt|kernel_perf|debug)"
_TRITON_FILE = r"(lock|.+\.(json|source|ttir|ttgir|glir|llir|ptx|cubin|sass|amdgcn|hsaco|so))"
_TRITON_FOLDERS = (r"triton/\d+/[\w-]{32,64}", "triton/[A-Z2-7]{52}", "[A-Z2-7]{52}")
_AUTOTUNE_RESULTS = f"cache/{_SHA256}"
# The paths of torch 2 and Triton 3, with one regular expression between each two slashes.
_LAYOUT = [
    f"{_SHARD}/({_COMPILED}|({_KEY}|{_SHA256})\\.best_config|{_DRAFT})",
    rf"{_SHARD}/__pycache__/{_KEY}\.[\w-]+\.pyc",
    f"fxgraph/{_SHARD}/{_KEY}/({_KEY}|{_DRAFT})",
    f"aotautograd/{_KEY}/({_KEY}|entry|{_DRAFT})",
    f"precompiled_headers/({_COMPILED}|{_DRAFT})",
    rf"precompiled_headers/locks/{_KEY}\.lock",
    rf"locks/({_KEY}|code_state_.+)\.lock",
    r"dynamo/code_state_.+\.pkl",
    f"dynamo/{_SHA256}/entry",
    _AUTOTUNE_RESULTS,
    *(f"{folder}/{_TRITON_FILE}" for folder in _TRITON_FOLDERS),
    *(rf"{folder}/tmp\.pid_[\w-]+/{_TRITON_FILE}" for folder in _TRITON_FOLDERS),
]


def inductor_cache(env: Mapping[str, str]) -> str:
    """Return the folder where torch.compile caches in this environment, by Inductor's own rule."""
    if env.get("TORCHINDUCTOR_CACHE_DIR"):
        return env["TORCHINDUCTOR_CACHE_DIR"]
    user = _first(env, "LOGNAME", "USER", "LNAME", "USERNAME")
    if not user:
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            user = f"uid_{os.getuid()}"
    name = "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)
    return os.path.join(_first(env, "TMPDIR", "TEMP", "TMP") or "/tmp", name)


def remove_compiled(folder: Path, is_default: bool = False) -> int:
    """Remove the compiler's files and the subfolders that this empties. Return how many files went.

    In Inductor's default folder, its subfolders that were already empty go too.
    """
    return _remove(folder, [path.split("/") for path in _LAYOUT], is_default)


def _remove(folder: Path, layout: list[list[str]], is_default: bool) -> int:
    removed = 0
    for entry in list(folder.iterdir()):
        rests = [rest for name, *rest in layout if re.fullmatch(name, entry.name)]
        if entry.is_symlink():
            continue
        if any(rests) and entry.is_dir():
            inside = _remove(entry, list(filter(None, rests)), is_default)
            removed += inside
            if inside or is_default:
                with suppress(OSError):  # it holds something else too
                    entry.rmdir()
        elif [] in rests and entry.is_file() and not _only_looks_like_autotune_results(entry):
            entry.unlink()
            removed += 1
    return removed


def _only_looks_like_autotune_results(path: Path) -> bool:
    """Other programs also keep files as `cache/<sha256>`, so here the content decides."""
    if not re.fullmatch(_AUTOTUNE_RESULTS, f"{path.parent.name}/{path.name}"):
        return False
    with path.open("rb") as file:
        return not re.match(rb'\{\s*"system":', file.read(64))


def _first(env: Mapping[str, str], *names: str) -> str | None:
    return next((env[name] for name in names if env.get(name)), None)
