"""`check`: the local checks of a deploy."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from dflashctl.agent.common.secrets import mask_half
from dflashctl.agent.common.text import redact
from dflashctl.config.load import HostConfig
from dflashctl.host.connection import Host
from dflashctl.project.checks.faults import MAX_TEXT_LENGTH, Fault, FaultsFound
from dflashctl.project.checks.warnings import find_warnings
from dflashctl.project.scan import Scan, scan


class Checked(TypedDict):
    files: int
    python_files: int
    faults: list[Fault]
    warnings: list[Fault]


def check(host: Host, paths: Sequence[Path], strict: bool) -> Checked:
    scanned = checked_scan(host, paths, True, strict)
    return {
        "files": len(scanned.files),
        "python_files": scanned.python_files,
        "faults": [],
        "warnings": warnings_on(host.config, scanned),
    }


def checked_scan(host: Host, paths: Sequence[Path], checks: bool, strict: bool) -> Scan:
    """Select and hash the files, and raise FaultsFound if a check refuses one."""
    config = host.config
    scanned = scan(config, paths)
    for note in scanned.left_out:
        host.notice(note)
    if checks and (faults := scanned.faults or (strict and warnings_on(config, scanned))):
        raise FaultsFound(_masked(config, faults))
    return scanned


def warnings_on(config: HostConfig, scanned: Scan) -> list[Fault]:
    return _masked(config, find_warnings(config, scanned))


def _masked(config: HostConfig, faults: list[Fault]) -> list[Fault]:
    """Mask the secrets in the source lines that the faults quote."""

    def masked(text: str) -> str:
        was_cut = len(text) == MAX_TEXT_LENGTH
        return redact(mask_half(text, config.secrets) if was_cut else text, config.secrets)

    return [
        {**one, "message": redact(one["message"], config.secrets), "text": masked(one["text"])}
        for one in faults
    ]
