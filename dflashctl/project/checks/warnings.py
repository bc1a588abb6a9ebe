"""The checks that only warn. They are slower, so a deploy runs them while it connects."""

import sys
from typing import Any

from dflashctl import __version__
from dflashctl.config.cache import JsonCache
from dflashctl.config.load import HostConfig
from dflashctl.project.checks.data import check_json, check_secret, check_weights, check_yaml
from dflashctl.project.checks.faults import Fault
from dflashctl.project.checks.imports import LeftOut
from dflashctl.project.checks.python import inspect_python, is_python
from dflashctl.project.scan import MAX_CHECKED_BYTES, Scan


def find_warnings(config: HostConfig, scanned: Scan) -> list[Fault]:
    found = list(scanned.warnings)
    left_out = LeftOut(config.root, scanned.files, config.settings.links)
    with JsonCache("advice", str(config.root), sys.version, __version__) as cache:
        for path, entry in scanned.files.items():
            if path in scanned.unchecked:
                continue
            if path not in scanned.named and (weights := check_weights(path, entry["size"])):
                found.append(weights)
            known = cache.known.get(path)
            if not known or known[0] != entry["sha256"]:
                known = [entry["sha256"], *_inspect(config, path, entry["size"])]
                cache.note(path, known)
            found += known[1]
            if known[2] and not scanned.partial:
                found += left_out.check(path, known[2])
    return sorted(found, key=lambda one: (one["file"], one["line"]))


def _inspect(config: HostConfig, path: str, size: int) -> tuple[list[Fault], list[Any]]:
    """Return a file's own warnings, and its imports."""
    try:
        source = (config.root / path).read_bytes() if size <= MAX_CHECKED_BYTES else b""
    except OSError:  # gone since the scan, which the deploy reports if it matters
        source = b""
    if not source:
        return [], []
    found, imports = inspect_python(path, source) if is_python(path, source[:256]) else ([], [])
    found += filter(None, (check(path, source) for check in (check_yaml, check_json)))
    if secret := check_secret(path, source):
        found = [{**one, "text": ""} for one in found]  # another warning may quote the secret
        found.append(secret)
    return found, imports
