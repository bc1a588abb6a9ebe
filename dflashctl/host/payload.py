"""The agent, packed to travel on the stdin of the host's Python."""

import hashlib
import io
import os
import threading
import zipfile
from functools import cache
from pathlib import Path

from dflashctl import agent

# The same short ASCII command line for every version. With no input, it does nothing.
_READ_AND_RUN = "import sys;i=sys.stdin.buffer;exec(i.read(int(i.readline() or 0)))"
ARGUMENTS = ["-I", "-S", "-B", "-X", "utf8", "-c", _READ_AND_RUN]

_FOLDER = Path(agent.__file__).parent
_MAIN = "from dflashctl_agent.daemon import main\nmain()\n"
_PACKING = threading.Lock()


def agent_payload(workspace: str) -> bytes:
    """Return the stdin for a Python that was started with `ARGUMENTS`."""
    with _PACKING:  # pack once, even if all members of a group ask at the same time
        archive = _archive()
    bootstrap = (_FOLDER / "bootstrap.py").read_bytes()
    version = hashlib.sha256(archive).hexdigest()[:16]
    header = f"{len(archive)} {version} {os.fsencode(workspace).hex()}\n"
    return b"%d\n" % len(bootstrap) + bootstrap + header.encode() + archive


@cache
def _archive() -> bytes:
    """Zip the agent with fixed dates and order, so that one version always has one hash."""
    members = {"__main__.py": _MAIN.encode()}
    for path in sorted(_FOLDER.rglob("*.py")):
        members[f"dflashctl_agent/{path.relative_to(_FOLDER).as_posix()}"] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
