"""A pretend Proxmox host: real namespaces, a real sshd on their loopback, a real LXC container.

The container is unprivileged, as Proxmox's are by default. Its root folder is an idmapped mount, so
a file that a test writes there from outside belongs to the container's root.

Ending one process removes all of it. The host's mounts, users and processes are its own.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.rig.waiting import wait_for

CONTAINER = 200
STOPPED_CONTAINER = 201
MAPPED_ROOT = 100000  # the host's id for the root of an unprivileged container
PORT = 2222
PASSWORD = "correct horse"
STAND_INS = Path(__file__).parent / "stand_ins"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
MODEL_CACHE = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))

_PROGRAMS = (
    *("unshare", "nsenter", "ip", "sshd", "ssh", "tmux", "sudo", "openssl"),
    *("lxc-start", "newuidmap"),
)

_BOOT = """
set -e
cd "$1"
ip link set lo up
hostname pve
mount -t tmpfs -o mode=755 tmpfs /run
eval "$2"
mkdir /run/sshd
for file in passwd shadow sudoers subuid subgid; do mount --bind etc/$file /etc/$file; done
mount --all --fstab etc/fstab
ulimit -Sn 1024
/usr/sbin/sshd -f "$1/etc/sshd_config" -E "$1/sshd.log"
lxc-start -P "$1/lxc" -n 200 -o "$1/lxc.log"
until test -e /run/sshd.pid; do sleep 0.01; done
echo ready
read  # until the tests end, however they do
"""


def missing_for_rig():
    """Why the rig cannot run here, or None."""
    if os.geteuid() != 0:
        return "the rig needs root"
    absent = [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    return f"the rig needs {', '.join(absent)}" if absent else None


def keygen(path, *options):
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path, *options], check=True
    )
    return Path(f"{path}.pub").read_text()


class Proxmox:
    _NAMESPACES = ("--mount", "--net", "--pid", "--uts")
    _SETUP = "mount -t tmpfs tmpfs /sys/fs/cgroup"  # this host has no cgroups

    def __init__(self, folder, privileged=False):
        folder.chmod(0o755)
        self.folder, self.privileged = folder, privileged
        self.home = folder / "root"  # root's home, on the laptop's side of ssh and on the host's
        self.ssh = self.home / ".ssh"
        self.lxc = folder / "lxc"
        self.rootfs = self.lxc / str(CONTAINER) / "rootfs"
        self.staging = folder / "staging"  # the TMPDIR of ssh sessions
        self.path = f"{folder}/sbin:{folder}/bin:{SYSTEM_PATH}"
        self._write_host()
        self._write_container(CONTAINER)
        (self.lxc / str(STOPPED_CONTAINER)).mkdir()
        shutil.copy(self.rootfs.parent / "config", self.lxc / str(STOPPED_CONTAINER))
        self._unshare = subprocess.Popen(
            self._unshare_command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": SYSTEM_PATH},
        )
        if self._unshare.stdout.readline() != b"ready\n":
            self.close()
            raise RuntimeError("".join(log.read_text() for log in folder.glob("*.log")))
        [self._init] = _children(self._unshare.pid)
        self.proc = Path(f"/proc/{self._init}/root/proc")

    def close(self):
        inits = _children(self._unshare.pid)
        self._unshare.kill()
        self._unshare.communicate()
        wait_for(lambda: not any(Path(f"/proc/{pid}/ns/mnt").exists() for pid in inits))

    def on_host(self, cwd="/"):
        """The prefix that runs a command on the host. The laptop's commands run there too."""
        return ["nsenter", "-t", self._init, *self._NAMESPACES, f"--wdns={cwd}"]

    def in_container(self, number=CONTAINER):
        attach = ["lxc-attach", "-P", self.lxc, "-n", str(number), "--clear-env", "--"]
        return [*self.on_host(), *attach, "env", "HOME=/root", f"PATH={SYSTEM_PATH}"]

    def pct_calls(self):
        """The calls since this was last asked."""
        file = self.lxc / "calls"
        calls = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("")
        return calls

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted ")

    def cut_connections(self):
        """Kill the sshd processes that serve a connection, as a lost network would end them."""
        script = "p=$(cat /run/sshd.pid); kill -9 $(cat /proc/$p/task/$p/children)"
        subprocess.run([*self.on_host(), "sh", "-c", script], check=True)

    def run(self, *argv):
        command, env = [*self.on_host(), *argv], {"PATH": SYSTEM_PATH}
        return subprocess.run(command, check=True, env=env, stdout=subprocess.PIPE).stdout.decode()

    def start_container(self, number=CONTAINER):
        # Not through `run`: the container would hold its pipe open.
        command = [*self.on_host(), "lxc-start", "-P", self.lxc, "-n", str(number)]
        subprocess.run(command, check=True, env={"PATH": SYSTEM_PATH})

    def stop_container(self, number=CONTAINER):
        """A power cut: every process in it is killed at once."""
        self._lxc("stop", number, "--kill")

    def init_pid(self, number=CONTAINER):
        """As the host knows it. Empty while the container is stopped."""
        info = [*self.on_host(), "lxc-info", "-P", self.lxc, "-n", str(number), "-pH"]
        return subprocess.run(info, capture_output=True, text=True).stdout.strip()

    def reboot_container(self):
        self.stop_container()
        self.start_container()

    def add_container(self, number):
        self._write_container(number)
        self.start_container(number)

    def bind(self, source, target, number=CONTAINER):
        """Restart the container with a folder of the host at `target`, like Proxmox's `mp0`.

        Its owner is not mapped: the host's root is `nobody` inside, and MAPPED_ROOT is root.
        """
        with (self.lxc / str(number) / "config").open("a") as config:
            config.write(f"lxc.mount.entry = {source} {target[1:]} none bind,create=dir 0 0\n")
        self.stop_container(number)
        self.start_container(number)

    def bridge(self, addresses):
        """Join containers, each in its own network namespace: {200: "10.77.0.2", ...}.

        One that is already joined stays as it is.
        """
        script = ["ip link show vmbr0 2>&1 || ip link add vmbr0 up type bridge"]
        for number, address in addresses.items():
            pid = self.init_pid(number)
            hardware = f"02:00:00:00:00:{number % 256:02x}"  # the same at each start
            script += [
                f"if ! nsenter -t {pid} -n ip link show eth0 2>&1; then",
                f"ip link add veth{pid} type veth peer name eth0 netns {pid}",
                f"ip link set veth{pid} master vmbr0 up",
                f"nsenter -t {pid} -n ip link set eth0 address {hardware} up",
                f"nsenter -t {pid} -n ip address add {address}/24 dev eth0",
                f"nsenter -t {pid} -n ip link set lo up",
                "fi",
            ]
        self.run("bash", "-ec", "\n".join(script))

    def reload_sshd(self, *lines):
        config, log = self.folder / "etc/sshd_config", self.folder / "sshd.log"
        starts = log.read_text().count("Server listening")
        config.write_text("\n".join([*lines, config.read_text()]))
        subprocess.run([*self.on_host(), "sh", "-c", "kill -HUP $(cat /run/sshd.pid)"], check=True)
        wait_for(lambda: log.read_text().count("Server listening") > starts)

    def _lxc(self, verb, number, *options):
        return self.run(f"lxc-{verb}", "-P", self.lxc, "-n", str(number), *options)

    def _unshare_command(self):
        unshare = ["unshare", *self._NAMESPACES, "--fork", "--mount-proc", "--kill-child"]
        return [*unshare, "bash", "-c", _BOOT, "-", self.folder, self._SETUP]

    def _write_host(self):
        folder = self.folder
        for name in ("etc", "sbin", "staging", "root/.ssh", "lxc", "alice"):
            (folder / name).mkdir(parents=True)
        self.staging.chmod(0o1777)
        shutil.copy(STAND_INS / "pct", folder / "sbin")
        (self.lxc / "calls").touch()
        self.host_key = " ".join(keygen(folder / "etc/host_key").split()[:2])
        (folder / "etc/authorized_keys").write_text(keygen(self.ssh / "key"))
        (self.ssh / "known_hosts").write_text(f"[127.0.0.1]:{PORT} {self.host_key}\n")
        (self.ssh / "config").write_text(
            f"Host pve\n HostName 127.0.0.1\n Port {PORT}\n User root\n IdentityFile ~/.ssh/key\n"
            " SendEnv LANG LC_*\n"
        )
        hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
        files = {
            "passwd": f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:101:65534::/run/sshd:/bin/false\n"
            f"alice:x:1000:1000::{folder}/alice:/bin/bash\n",
            "shadow": f"root:{hashed}:20000::::::\nalice:*:20000::::::\n",
            "sudoers": f'Defaults secure_path="{self.path}"\nDefaults !fqdn\n',
            "subuid": f"root:{MAPPED_ROOT}:65536\n",
            "subgid": f"root:{MAPPED_ROOT}:65536\n",
            # The mapped root mounts these, and could not reach them under a closed /root.
            "fstab": "".join(
                f"{source} /run/shared/{index} none bind,X-mount.mkdir\n"
                for index, source in enumerate(self._shared().values())
            ),
            "sshd_config": f"""
                ListenAddress 127.0.0.1:{PORT}
                HostKey {folder}/etc/host_key
                AuthorizedKeysFile {folder}/etc/authorized_keys
                PermitRootLogin yes
                StrictModes no
                UsePAM no
                AcceptEnv LANG LC_*
                Subsystem sftp /usr/lib/openssh/sftp-server
                SetEnv PATH={self.path} TMPDIR={self.staging} TMUX_TMPDIR={folder}
                """,
        }
        for name, text in files.items():
            (folder / "etc" / name).write_text(text)
        (folder / "etc/sudoers").chmod(0o440)

    def _write_container(self, number):
        root = self.lxc / str(number) / "rootfs"
        config = [
            f"lxc.rootfs.path = dir:{root}",
            "lxc.uts.name = trainbox",
            "lxc.net.0.type = empty",
            *self._write_root(root, number),
        ]
        options = "bind,ro,create=dir" + ("" if self.privileged else ",idmap=container")
        for index, target in enumerate(self._shared()):
            config.append(f"lxc.mount.entry = /run/shared/{index} {target} none {options} 0 0")
        if not self.privileged:
            config += [f"lxc.idmap = {ids} 0 {MAPPED_ROOT} 65536" for ids in "ug"]
            config += ["lxc.rootfs.options = idmap=container"]
        (root.parent / "config").write_text("\n".join(config) + "\n")

    def _write_root(self, root, number):
        """Make the container's files, and return the lines of LXC's config that start it."""
        for name in ("etc", "root", "tmp", "workspace", "usr", "proc", "dev"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
        (root / "etc/group").write_text("root:x:0:\n")
        (root / "init").write_text("#!/bin/bash\nwhile :; do sleep 1000 & wait; done\n")
        (root / "init").chmod(0o755)
        return [
            "lxc.autodev = 1",
            "lxc.pty.max = 64",
            "lxc.mount.auto = proc:mixed",
            "lxc.init.cmd = /init",
            "lxc.mount.entry = tmpfs dev/shm tmpfs create=dir 0 0",
            "lxc.mount.entry = /usr usr none bind,ro 0 0",
            "lxc.mount.entry = /etc/alternatives etc/alternatives none bind,ro,create=dir 0 0",
        ]

    def _shared(self):
        """The folders of this machine that every container sees, by their paths inside."""
        shared = {
            prefix[1:]: prefix for prefix in (sys.base_prefix, sys.prefix) if prefix != "/usr"
        }
        shared["usr/local/bin"] = self.folder / "bin"
        if MODEL_CACHE.is_dir():
            shared["root/.cache/huggingface"] = MODEL_CACHE
        return shared


def _children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
