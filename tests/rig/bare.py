"""A real, bare Debian root for the rig's container, and the packages that it can install offline.

All of it is downloaded once, before any rig starts, and kept in ~/.cache/dflashctl-tests.
"""

import shutil
import subprocess
import sys

from tests.rig.debian import cached, debootstrap, missing_for_debian, run
from tests.rig.proxmox import CONTAINER

_PYTHON = "3.11"
_DEBS = ["python3", "python3-venv", "python3-dev", "ca-certificates", "tmux", "build-essential"]
_WHEELS = ["pyyaml", "idna"]


def missing_for_bare():
    return missing_for_debian("dpkg-scanpackages")


def downloaded():
    """The folder that holds root/, debs/ and wheels/."""
    return cached("1", _download)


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
    binds = []
    for name in ("debs", "wheels"):
        # By way of /run, since the container's root cannot enter the cache.
        lab.pve.run("mount", "--bind", "-o", "X-mount.mkdir", source / name, f"/run/{name}")
        binds.append(f"lxc.mount.entry = /run/{name} mnt/{name} none bind,ro,create=dir 0 0")
    file.write_text("\n".join([f"lxc.rootfs.path = dir:{root}", *kept, *binds, ""]))
    lab.pve.rootfs = root
    lab.pve.reboot_container()


def _download(folder):
    root, debs = folder / "root", folder / "debs"
    debootstrap(root)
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
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", *_DEBS)
    (debs / "Packages").write_bytes(run("dpkg-scanpackages", ".", cwd=debs))
    for lists in (folder / "lists", root / "var/lib/apt/lists"):
        shutil.rmtree(lists)
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:"]
    run(*pip, "--python-version", _PYTHON, "--dest", folder / "wheels", *_WHEELS)
