"""A stand-in for the supervisor's end of the hook, and Pythons that report to it."""

import json
import os
import select
import socket
import subprocess
import sys
import time

from dflashctl.agent.hook.facts import MAX_PACKET_BYTES, SOCKET_VARIABLE
from dflashctl.agent.launch.start import hook_files
from dflashctl.host.payload import _archive


def store_hook(folder):
    """Write the hook as a launch does, and return the folder for PYTHONPATH."""
    for name, content in hook_files(_archive()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


class Receiver:
    """It reads only while `run` or `read_until` is called, and is frozen in between."""

    def __init__(self, folder):
        self.folder = folder
        name = f"dflashctl-test-{os.urandom(8).hex()}"
        self.env = {"PYTHONPATH": str(store_hook(folder / "hook")), SOCKET_VARIABLE: name}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._open = {}
        self._jobs = []
        self.connections = []  # the facts of each
        self.packets = 0

    def start(self, *arguments, python=sys.executable, env=(), hooked=True):
        env = {"PATH": os.environ["PATH"], **(self.env if hooked else {}), **dict(env)}
        with (self.folder / "output").open("wb") as output:
            job = subprocess.Popen(
                [python, *arguments],
                cwd=self.folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        self._jobs.append(job)
        return job

    def run(self, *arguments, code=0, **options):
        """Run a Python to its end, and return what it printed."""
        job = self.start(*arguments, **options)
        self.read_until(lambda: job.poll() is not None)
        assert job.returncode == code, self.output
        return self.output

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def open_connections(self):
        return len(self._open)

    def read_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"{self.connections}\n{self.output}"
            self._read(0.02)
        while self._read(0):
            pass

    def _read(self, seconds):
        ready, _, _ = select.select([self._listener, *self._open], [], [], seconds)
        for one in ready:
            if one is self._listener:
                self.connections.append([])
                self._open[one.accept()[0]] = self.connections[-1]
            elif packet := one.recv(MAX_PACKET_BYTES):
                self._open[one] += json.loads(packet)
                self.packets += 1
            else:
                del self._open[one]
                one.close()
        return bool(ready)

    def facts(self, kind):
        return [fact for facts in self.connections for fact in facts if fact["kind"] == kind]

    def last_step(self, counter):
        """Return the step and the total."""
        steps = [fact for fact in self.facts("step") if fact["counter"] == counter]
        return (steps[-1]["step"], steps[-1]["total"]) if steps else None

    def series(self, name):
        """Return a metric's steps and values."""
        logged = self.facts("metrics")
        return [(fact["step"], fact["values"][name]) for fact in logged if name in fact["values"]]

    def losses(self):
        logged = self.facts("metrics")
        return [(fact["step"], fact["values"][fact["loss"]]) for fact in logged if fact["loss"]]

    def die(self):
        for one in (self._listener, *self._open):
            one.close()

    def close(self):
        self.die()
        for job in self._jobs:
            job.kill()
            job.communicate()
