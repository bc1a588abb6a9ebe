import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.rig.facts import Receiver
from tests.rig.lab import Lab
from tests.rig.proxmox import missing_for_rig
from tests.rig.systemd import missing_for_systemd

# scripts/test-cuda runs these, with a CUDA build of torch.
collect_ignore = ["cuda"]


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
    need("systemd" in kind and missing_for_systemd())
    # Not under tmp_path, which is too long for the sockets of ssh and tmux.
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    folder.chmod(0o755)
    lab = Lab(kind, folder)
    yield lab
    lab.close()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def receiver(tmp_path):
    receiver = Receiver(tmp_path)
    yield receiver
    receiver.close()


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    """The programs of a new environment, which has the wheel and no torch."""
    folder, root = tmp_path_factory.mktemp("wheel"), Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, root], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    programs = folder / "venv/bin"
    subprocess.run([programs / "pip", "install", "-q", *folder.glob("*.whl")], check=True)
    return programs


def _python(minor, need):
    path = os.environ.get(f"PYTHON3{minor}") or shutil.which(f"python3.{minor}")
    program = f"import sys; sys.version_info[1] == {minor} and print(sys.executable)"
    found = path and subprocess.run([path, "-c", program], capture_output=True, text=True).stdout
    need(not found and f"it needs python3.{minor} on the PATH, or named by PYTHON3{minor}")
    return found.strip()


@pytest.fixture
def oldest_python(need):
    return _python(9, need)


@pytest.fixture
def too_old_python(need):
    return _python(8, need)
