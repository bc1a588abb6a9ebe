"""A real, bare Debian root for the rig's container, and the packages that it can install offline.

All of it is downloaded once, before any rig starts, and kept in ~/.cache/dflashctl-tests.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig.proxmox import CONTAINER, SYSTEM_PATH

_SUITE, _PYTHON = "bookworm", "3.11"
_DEBS = ["python3", "python3-venv", "python3-dev", "ca-certificates", "tmux", "build-essential"]
_WHEELS = ["pyyaml", "idna"]
_CACHE = Path.home() / ".cache/dflashctl-tests"
_ENV = {**os.environ, "PATH": SYSTEM_PATH}


def missing_for_bare():
    absent = [
        n for n in ("debootstrap", "dpkg-scanpackages") if not shutil.which(n, path=SYSTEM_PATH)
    ]
    return f"a bare Debian root needs {', '.join(absent)}" if absent else None


def downloaded():
    """The folder that holds root/, debs/ and wheels/. It appears whole or not at all."""
    folder = _CACHE / f"{_SUITE}-1"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=_CACHE))
            _download(draft)
            draft.rename(folder)
    return folder


def make_bare(lab, source):
    """Restart the lab's container on a copy of that root, with its packages under /mnt."""
    root = lab.folder / "bare"
    subprocess.run(["cp", "-a", "--reflink=auto", source / "root", root], check=True)
    (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/mnt/debs ./\n")
    (root / "etc/dpkg/dpkg.cfg.d/no-fsync").write_text("force-unsafe-io\n")
    shutil.copy(lab.pve.rootfs / "init", root)
    file = lab.pve.lxc / str(CONTAINER) / "config"
    kept = [
        line
        for line in file.read_text().splitlines()
        if "bind" not in line and not line.startswith("lxc.rootfs.path")
    ]
    binds = [
        f"lxc.mount.entry = {source / name} mnt/{name} none bind,ro,create=dir 0 0"
        for name in ("debs", "wheels")
    ]
    file.write_text("\n".join([f"lxc.rootfs.path = dir:{root}", *kept, *binds, ""]))
    lab.pve.rootfs = root
    lab.pve.reboot_container()


def _download(folder):
    root, debs = folder / "root", folder / "debs"
    # In a mount namespace, so that a debootstrap that is killed leaves no /proc mounted.
    _run("unshare", "-m", "debootstrap", "--variant=minbase", _SUITE, root)
    for deb in root.glob("var/cache/apt/archives/*.deb"):
        deb.unlink()
    for name in ("lists/partial", "debs/partial"):
        (folder / name).mkdir(parents=True)
    options = {
        "Dir::Etc::sourcelist": root / "etc/apt/sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::Etc::trustedparts": root / "etc/apt/trusted.gpg.d",
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": root / "var/lib/dpkg/status",
        "Dir::Cache": folder / "lists",
        "Dir::Cache::archives": debs,
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--no-install-recommends", *_DEBS)
    (debs / "Packages").write_bytes(_run("dpkg-scanpackages", ".", cwd=debs))
    for lists in (folder / "lists", root / "var/lib/apt/lists"):
        shutil.rmtree(lists)
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:"]
    _run(*pip, "--python-version", _PYTHON, "--dest", folder / "wheels", *_WHEELS)


def _run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, env=_ENV, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout
