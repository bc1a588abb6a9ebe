"""Real Debian roots for the rig's container, downloaded once into ~/.cache/dflashctl-tests."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.rig.proxmox import SYSTEM_PATH

SUITE = "bookworm"
_CACHE = Path.home() / ".cache/dflashctl-tests"


def missing_for_debian(*programs):
    absent = [n for n in ("debootstrap", *programs) if not shutil.which(n, path=SYSTEM_PATH)]
    return f"a Debian root needs {', '.join(absent)}" if absent else None


def cached(name, download):
    """The folder that `download(folder)` once filled. It appears whole or not at all."""
    folder = _CACHE / f"{SUITE}-{name}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=_CACHE))
            download(draft)
            draft.rename(folder)
    return folder


def debootstrap(root, *options):
    # In a mount namespace, so that a debootstrap that is killed leaves no /proc mounted.
    run("unshare", "-m", "debootstrap", "--variant=minbase", *options, SUITE, root)
    for deb in root.glob("var/cache/apt/archives/*.deb"):
        deb.unlink()


def run(*argv, **options):
    env = {**os.environ, "PATH": SYSTEM_PATH}
    done = subprocess.run(argv, capture_output=True, env=env, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout
