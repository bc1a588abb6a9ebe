"""The pretend Proxmox host, with a container that boots Debian under real systemd.

Each container has its own copy of that root, except for /usr, which all share read-only. The ssh
alias `trainbox` logs in to it as alice, through PAM, as to an ordinary host.
"""

import shutil
import subprocess

from tests.rig import debian
from tests.rig.cgroups import Cgroup, missing_for_cgroup
from tests.rig.proxmox import CONTAINER, Proxmox
from tests.rig.waiting import wait_for

ALICE = 1000
_PACKAGES = (
    *("systemd", "systemd-sysv", "dbus", "dbus-user-session", "libpam-systemd", "openssh-server"),
    # With these, `setup` has nothing to install.
    *("python3", "python3-venv", "python3-dev", "tmux", "procps", "ca-certificates", "g++"),
)

_HOST_SETUP = """
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /sys/fs/cgroup/init.scope
echo 1 > /sys/fs/cgroup/init.scope/cgroup.procs
mkfifo /run/reboots
while read -r number < /run/reboots; do
    until lxc-wait -P "$1/lxc" -n "$number" -s STOPPED; do :; done  # it fails as LXC hangs up
    lxc-start -P "$1/lxc" -n "$number"
done >> "$1/reboots.log" 2>&1 &
"""
# When LXC 5.0 reboots a container by itself, it forgets to map the root folder. A hook that fails
# makes it stop the container instead, and the host then starts it.
_POST_STOP = """#!/bin/sh
test "$LXC_TARGET" = reboot || exit 0
echo "$LXC_NAME" > /run/reboots
exit 1
"""


def missing_for_systemd():
    return missing_for_cgroup() or debian.missing_for_debian()


class SystemdProxmox(Proxmox):
    """`stop_container` is a power cut, and `reboot_container` a power cut and a start."""

    _NAMESPACES = (*Proxmox._NAMESPACES, "--cgroup")
    _SETUP = _HOST_SETUP

    def __init__(self, folder):
        self._debian = debian.cached("systemd-2", _download) / "root"
        self.cgroup = Cgroup()
        super().__init__(folder)
        self.wait_until_booted()

    def close(self):
        super().close()
        self.cgroup.remove()

    def on_host(self, cwd="/"):
        return [*self.cgroup.entering("init.scope"), *super().on_host(cwd)]

    def start_container(self, number=CONTAINER, wait=True):
        super().start_container(number)
        if wait:
            self.wait_until_booted(number)

    def wait_until_booted(self, number=CONTAINER):
        """Until systemd has started every unit, or has failed to."""
        ask = [*self.in_container(number), "systemctl", "is-system-running", "--wait"]
        wait_for(lambda: _output(ask) in ("running", "degraded"))

    def shut_down_container(self, number=CONTAINER):
        """As `pct shutdown` does. It returns when the container has stopped."""
        self._lxc("stop", number, "--nokill", "--timeout", "120")

    def reboot_from_inside(self, number=CONTAINER, wait=True):
        """Without `wait`, it returns as soon as the next boot has begun."""
        old = self.init_pid(number)
        _output([*self.in_container(number), "systemctl", "reboot"])  # which the reboot may end
        wait_for(lambda: self.init_pid(number) not in ("", old), 120)
        if wait:
            self.wait_until_booted(number)

    def freeze_container(self, number=CONTAINER):
        """As a backup in suspend mode does."""
        self._lxc("freeze", number)

    def thaw_container(self, number=CONTAINER):
        self._lxc("unfreeze", number)

    def _unshare_command(self):
        return [*self.cgroup.entering(), *super()._unshare_command()]

    def _write_host(self):
        super()._write_host()
        (self.lxc / "post-stop").write_text(_POST_STOP)
        (self.lxc / "post-stop").chmod(0o755)
        sshd = f"lxc-attach -P {self.lxc} -n {CONTAINER} --clear-env -- /usr/sbin/sshd -i"
        with (self.ssh / "known_hosts").open("a") as file:
            file.write(f"trainbox {self.host_key}\n")
        config = self.ssh / "config"
        config.write_text(
            "Host trainbox\n User alice\n IdentityFile ~/.ssh/key\n SendEnv LANG LC_*\n"
            f" ProxyCommand {sshd}\n{config.read_text()}"
        )

    def _shared(self):
        return {"usr": self._debian / "usr", **super()._shared()}

    def _write_root(self, root, number):
        own = [path for path in self._debian.iterdir() if path.name not in ("usr", "dev")]
        for name in ("usr", "dev", "workspace"):
            (root / name).mkdir(parents=True)
        debian.run("cp", "-a", *own, root)
        (root / "root").chmod(0o755)  # this Python may be under it
        shutil.copy(self.folder / "etc/host_key", root / "etc/ssh/ssh_host_ed25519_key")
        shutil.copy(self.folder / "etc/authorized_keys", root / "etc/ssh")
        (root / "etc/systemd/system/sys-kernel-debug.mount").symlink_to(
            "/dev/null"
        )  # it would fail
        return [
            "lxc.include = /usr/share/lxc/config/common.conf",
            "lxc.include = /usr/share/lxc/config/userns.conf",
            "lxc.cgroup.relative = 0",
            f"lxc.cgroup.dir.monitor = lxc.monitor/{number}",
            f"lxc.cgroup.dir.container = lxc/{number}",
            "lxc.cgroup.dir.container.inner = ns",
            "lxc.mount.auto = sys:mixed",
            "lxc.monitor.unshare = 1",
            "lxc.tty.max = 0",
            f"lxc.hook.post-stop = {self.lxc}/post-stop",
        ]


def _output(argv):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    return done.stdout.decode().strip()


def _download(folder):
    root = folder / "root"
    debian.debootstrap(root, f"--include={','.join(_PACKAGES)}")
    debian.run("chroot", root, "useradd", "-m", "-u", str(ALICE), "-s/bin/bash", "-p*", "alice")
    # sshd is started for each connection. The timers would start work in the middle of a test.
    debian.run("chroot", root, "systemctl", "disable", "ssh", "e2scrub_reap")
    shutil.rmtree(root / "etc/systemd/system/timers.target.wants")
    for key in root.glob("etc/ssh/ssh_host_*"):
        key.unlink()
    files = {
        "hostname": "trainbox\n",
        "hosts": "127.0.0.1 localhost trainbox\n",
        "resolv.conf": "",
        "tmpfiles.d/sshd.conf": "d /run/sshd\n",
        "ssh/sshd_config.d/rig.conf": "HostKey /etc/ssh/ssh_host_ed25519_key\n"
        "AuthorizedKeysFile /etc/ssh/authorized_keys\n",
    }
    for name, text in files.items():
        (root / "etc" / name).write_text(text)
    for name in ("var/lib/apt/lists", "var/lib/dpkg/info", "var/cache/debconf"):
        shutil.rmtree(root / name)  # most of what each test would copy
