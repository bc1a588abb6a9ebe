"""Ask systemd whether the host is shutting down, and tell one boot from another."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from .child import Child
from .processes import Process, boot_id

_TIMEOUT = 3.0


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def shutting_down() -> bool:
    """Whether systemd is taking the host down. Without systemd, this is always false."""
    if not has_systemd():
        return False
    if not _in_the_last_phase():
        with suppress(OSError):
            asked = Child(["systemctl", "is-system-running"], {"PATH": os.defpath})
            answer = asked.finish(time.monotonic() + _TIMEOUT)[1].strip()
            # Users ask through D-Bus, which systemd stops only after it has barred logins.
            if answer == "stopping" or (" " in answer and os.path.exists("/run/nologin")):
                return True
    return _in_the_last_phase()


def _in_the_last_phase() -> bool:
    """Whether systemd has made way for the program that signals every remaining process."""
    init = Process.find(1)
    return bool(init and init.name.startswith("systemd-shutdow"))


def this_boot() -> str:
    """Name this boot. A container keeps the kernel's boot id, but gets a new init."""
    init = Process.find(1)
    return f"{boot_id()}/{init.started if init else 0}"
