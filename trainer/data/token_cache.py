"""Tokenized documents on disk, written once and then memory-mapped.

A cache is a folder named by a hash of its inputs. `ids` and `supervised` hold the documents end to
end, `ends` the offset at which each one stops, and `index.json` the counts and checksums.
"""

import fcntl
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.tokenization import Document, Tally
from trainer.utils import log
from trainer.utils.errors import writing
from trainer.utils.files import checksum, creating, digest, discard

FORMAT = 1
_ARRAYS = {"ids": "<i4", "supervised": "?", "ends": "<i8"}
_FILES = (*_ARRAYS, "index.json")


class TokenCache:
    def __init__(self, folder: Path) -> None:
        """Raises OSError, ValueError, KeyError or TypeError if the cache is damaged."""
        index = json.loads((folder / "index.json").read_bytes())
        self.tally = Tally(**index["tally"])
        self.fingerprint = digest(index["checksums"])
        for name in _ARRAYS:
            if checksum(folder / name) != index["checksums"][name]:
                raise ValueError(f"{name} does not match its checksum")
        self._ids, self._supervised, self._ends = (
            np.memmap(folder / name, kind, "r") if self.tally.tokens else np.empty(0, kind)
            for name, kind in _ARRAYS.items()
        )

    def __len__(self) -> int:
        return len(self._ends)

    def lengths(self) -> Tensor:
        return torch.from_numpy(np.diff(self._ends, prepend=0))

    def __getitem__(self, index: int) -> Document:
        span = slice(self._ends[index - 1] if index else 0, self._ends[index])
        return Document(torch.tensor(self._ids[span]), torch.tensor(self._supervised[span]))


def cached(root: Path, key: Any, make: Callable[[Tally], Iterable[Document]]) -> TokenCache:
    """Open the cache for `key` under `root`, filling it from `make` first if it is missing."""
    folder = root / digest([FORMAT, key])
    with writing(root, "the same command tokenizes again"):
        root.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.notice(f"data: waiting for another trainer to finish {folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                try:
                    return TokenCache(folder)
                except (OSError, ValueError, KeyError, TypeError) as error:
                    log.notice(f"data: tokenizing again, since {folder} is damaged: {error}")
                    discard(folder, _FILES)
            _write(folder, make)
            return TokenCache(folder)


def _write(folder: Path, make: Callable[[Tally], Iterable[Document]]) -> None:
    scratch, tally, end = folder.with_suffix(".partial"), Tally(), 0
    with creating(folder, scratch, _FILES):
        with ExitStack() as stack:
            files = {name: stack.enter_context((scratch / name).open("wb")) for name in _ARRAYS}
            for document in make(tally):
                end += len(document.ids)
                parts = document.ids.numpy(), document.supervised.numpy(), [end]
                for (name, kind), part in zip(_ARRAYS.items(), parts, strict=True):
                    files[name].write(np.asarray(part, kind).tobytes())
        checksums = {name: checksum(scratch / name) for name in _ARRAYS}
        index = {"format": FORMAT, "tally": asdict(tally), "checksums": checksums}
        (scratch / "index.json").write_text(json.dumps(index, indent=2) + "\n")
