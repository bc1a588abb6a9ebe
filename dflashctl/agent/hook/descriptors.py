"""The hook's file descriptors. The job may close any of them, and reuse its number."""

from __future__ import annotations

import os

_files: dict[int, tuple[int, int]] = {}


def claim(descriptor: int) -> None:
    _files[descriptor] = _identity(descriptor)


def is_ours(descriptor: int) -> bool:
    try:
        return _identity(descriptor) == _files.get(descriptor)
    except OSError:
        return False


def close(descriptor: int) -> None:
    if is_ours(descriptor):
        os.close(descriptor)
    _files.pop(descriptor, None)


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
