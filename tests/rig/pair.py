"""The group `pair`: the rig's container as `a`, and a second one as `b`, joined by a bridge."""

import subprocess

import yaml

from tests.rig.proxmox import CONTAINER

NUMBERS = {"a": CONTAINER, "b": 202}
ADDRESSES = {"a": "10.77.0.2", "b": "10.77.0.3"}


class Pair:
    def __init__(self, lab):
        self.lab, self.pve = lab, lab.pve
        self.pve.add_container(NUMBERS["b"])
        self.reconnect()
        self.configure()

    def reconnect(self):
        """A container loses its eth0 when it stops."""
        self.pve.bridge({NUMBERS[name]: ADDRESSES[name] for name in NUMBERS})

    def configure(self, a=(), b=(), **shared):
        self.lab.settings |= shared
        hosts = {"a": dict(a), "b": {"container": NUMBERS["b"], **dict(b)}}
        file = {**self.lab.settings, "default": "pair", "groups": {"pair": ["a", "b"]}}
        self.lab.write("hosts.yaml", yaml.safe_dump({**file, "hosts": hosts}))

    def file(self, member, path):
        return self.pve.lxc / str(NUMBERS[member]) / "rootfs/workspace" / path

    def log(self, member, tag="tl"):
        file = self.file(member, f"train_{tag}.log")
        return file.read_text() if file.exists() else ""

    def sh(self, member, script):
        argv = [*self.pve.in_container(NUMBERS[member]), "bash", "-c", script]
        return subprocess.check_output(argv, text=True, stdin=subprocess.DEVNULL)

    def states(self, *arguments):
        return [member.get("state") for member in self.lab.status(*arguments)["members"]]
