"""Run dflashctl's agent for its systemd unit, unless another user could have changed the agent.

`setup` copies this file next to the unit, where only the unit's own user can write.
"""

from __future__ import annotations

import grp
import os
import pwd
import stat
import sys
from pathlib import Path

_UNMAPPED = 65534  # in an unprivileged container, the owner of the Proxmox host's files


def exposed(path: Path) -> Path | None:
    """Return the file, or a folder above it, that another user can write."""
    trusted = {0, os.getuid()}
    if Path("/proc/self/uid_map").read_text().split()[:2] != ["0", "0"]:
        trusted.add(_UNMAPPED)
    real = path.resolve()
    for one in filter(Path.exists, (real, *real.parents)):
        info = one.stat()
        sticky = one != real and info.st_mode & stat.S_ISVTX  # others cannot replace our entries
        others = 0o002 if _is_own_group(info.st_gid) else 0o022
        if info.st_uid not in trusted or (info.st_mode & others and not sticky):
            return one
    return None


def _is_own_group(number: int) -> bool:
    """Whether the group is this user's alone, as on Ubuntu, whose umask lets the group write."""
    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


if __name__ == "__main__":
    agent = Path(sys.argv[1]).resolve()
    if culprit := exposed(agent):
        sys.exit(f"nothing is resumed, since another user can write {culprit}")
    os.execv(
        sys.executable, [sys.executable, "-I", "-S", "-B", "-X", "utf8", str(agent), *sys.argv[2:]]
    )
