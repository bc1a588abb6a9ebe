"""`check`: the local checks of a deploy."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dflashctl.config.load import HostConfig
from dflashctl.project.checks import FaultsFound
from dflashctl.project.scan import Scan, scan


def check(
    config: HostConfig, paths: Sequence[Path], notice: Callable[[str], None], syntax: bool = True
) -> Scan:
    scanned = scan(config, paths)
    for note in scanned.left_out:
        notice(note)
    if syntax and scanned.faults:
        raise FaultsFound(scanned.faults)
    return scanned
