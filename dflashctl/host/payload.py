"""The agent, packed to travel on the stdin of the host's Python."""

import io
import zipfile
from pathlib import Path

from dflashctl import agent

_FOLDER = Path(agent.__file__).parent
_MAIN = "from dflashctl_agent.modes import main\nmain()\n"


def agent_payload() -> tuple[list[str], bytes]:
    """The arguments for Python, which are short and ASCII, and the bytes that it then reads."""
    bootstrap = (_FOLDER / "bootstrap.py").read_bytes()
    archive = _archive()
    code = f"import sys;exec(sys.stdin.buffer.read({len(bootstrap)}))"
    return ["-I", "-S", "-B", "-X", "utf8", "-c", code, str(len(archive))], bootstrap + archive


def _archive() -> bytes:
    """With fixed dates and order, so one version of the agent always has one hash."""
    members = {"__main__.py": _MAIN.encode()}
    for path in sorted(_FOLDER.rglob("*.py")):
        members[f"dflashctl_agent/{path.relative_to(_FOLDER).as_posix()}"] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
