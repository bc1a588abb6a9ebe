import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.rig.lab import Lab
from tests.rig.proxmox import missing_for_rig


@pytest.fixture
def need():
    """Skips the test by name for a contributor, and fails it in CI."""

    def check(reason):
        if reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture
def lab(request, need):
    kind = getattr(request, "param", "local")
    need(not shutil.which("tmux") and "it needs tmux")
    need(kind != "local" and missing_for_rig())
    # Not under tmp_path, which is too long for the sockets of ssh and tmux.
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    folder.chmod(0o755)
    lab = Lab(kind, folder)
    yield lab
    lab.close()
    shutil.rmtree(folder, ignore_errors=True)
