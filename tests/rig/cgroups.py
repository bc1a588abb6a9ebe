"""One child of this machine's cgroup v2 tree, which a rig has to itself."""

import os
import subprocess
import tempfile
from pathlib import Path

# It acts at the end of its input, so also when the tests are killed.
_REMOVE = """
cat
echo 1 > "$1/cgroup.kill"
until find "$1" -depth -type d -delete 2>/dev/null || ! test -d "$1"; do sleep 0.02; done
"""


def missing_for_cgroup():
    """Why this machine cannot give the rig a cgroup, or None."""
    if not (tree := _tree()):
        return "the rig needs a cgroup v2 tree"
    try:
        os.rmdir(tempfile.mkdtemp(prefix="dflashctl-rig-", dir=tree))
    except OSError as error:
        return f"the rig needs a cgroup of its own in {tree}: {error.strerror}"
    return None


class Cgroup:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="dflashctl-rig-", dir=_tree()))
        self._remover = subprocess.Popen(
            ["sh", "-c", _REMOVE, "-", self.path], stdin=subprocess.PIPE, start_new_session=True
        )
        self.path.chmod(0o755)

    def entering(self, child=""):
        """The prefix that runs a command in this cgroup, or in a child of it."""
        procs = self.path / child / "cgroup.procs"
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(procs)]

    def remove(self):
        """With all that is in it."""
        self._remover.communicate(timeout=60)


def _tree():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return next((path for _, path, kind, *_ in mounts if kind == "cgroup2"), None)
