"""Break a command at one of its stages, and check that nothing is lost. scripts/faults runs it.

A trial is a command, a stage (see tripwire.py) and a fault. The faults are a cut connection, a
killed CLI and a killed agent.
"""

import fcntl
import hashlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.rig.lab import CLI, Lab
from tests.rig.proxmox import missing_for_rig
from tests.rig.waiting import wait_for

COMMANDS = ("deploy", "launch", "stop", "rollback", "pull")
FAULTS = ("kill the agent", "cut the connection", "kill the CLI")
PUSH = 0  # the stage at which the bundle waits on the Proxmox host
_TRIPWIRE = Path(__file__).with_name("tripwire.py")


class Trials:
    def __init__(self, lab):
        self.lab, self.private = lab, lab.file(".dflashctl")
        self.trip = lab.file("/tmp/trip")
        self.version, self.launches = 0, 0
        self.outputs = {"out/model": random.Random(0).randbytes(3_500_000), "out/notes": b"kept"}
        lab.configure(
            keep_releases=2, stop_timeout=5, clear="/tmp/cache", exclude=["*.yaml", "here"]
        )
        self._edit()
        lab.run("deploy")
        for name, data in self.outputs.items():
            lab.put(f"runs/tl/{name}", data)

    def stages(self, command):
        """Their names, from a run that nothing disturbs."""
        self.run(command, -1, None)
        return self._passed

    def run(self, command, stage, fault):
        """Returns whether the fault struck. A command may take fewer stages than it did before."""
        arguments, allowed = getattr(self, f"_prepare_{command}")()
        said = self._logged()
        struck = self._disturb(arguments, stage, fault)
        self._check(allowed, said, command)
        if fault:
            self.lab.run(*arguments)
        self._check(allowed[-1:], said, command)
        getattr(self, f"_check_{command}", lambda: None)()
        return struck

    def _prepare_deploy(self):
        old = self._current()
        self._edit()
        return ["deploy"], [old, self.lab.run("deploy", "--dry-run", "--json").json["release"]]

    def _prepare_rollback(self):
        earlier = self._current()
        self._edit()
        self.lab.run("deploy")
        return ["rollback", earlier], [self._current(), earlier]

    def _prepare_launch(self):
        self._prepare_stop()
        self._edit()
        self.lab.run("deploy")
        self.lab.put("/tmp/cache/kernel", "")
        return self._launch(), [self._current()]

    def _prepare_stop(self):
        if not self._jobs():
            self.lab.run(*self._launch())
        self.lab.file("runs/tl/checkpoint").unlink(missing_ok=True)
        return ["stop"], [self._current()]

    def _prepare_pull(self):
        shutil.rmtree(self.lab.project / "here", ignore_errors=True)
        return ["pull", "out", "--tag", "tl", "--to", "here"], [self._current()]

    def _launch(self):
        self.launches += 1
        return ["launch", "--tag", "tl", "--", "checkpoint", f"say:launch {self.launches}."]

    def _edit(self):
        self.version += 1
        self.lab.write("version.txt", str(self.version))
        self.lab.write("pkg/same_version.txt", f"{self.version}\n")
        (self.lab.project / f"only_{self.version - 1}").unlink(missing_ok=True)
        self.lab.write(f"only_{self.version}", "")

    def _disturb(self, arguments, stage, fault):
        lab = self.lab
        shutil.rmtree(self.trip, ignore_errors=True)
        self.trip.mkdir()
        (self.trip / "pid").touch()
        with ExitStack() as stack:
            if stage == PUSH:
                fcntl.flock(stack.enter_context((lab.pve.lxc / "lock").open("a")), fcntl.LOCK_EX)
            lab.cli = [sys.executable, _TRIPWIRE, str(stage)]
            command, lab.cli = lab.start(*arguments), CLI

            def reached():
                if stage == PUSH:
                    return list(lab.pve.staging.glob("*/bundle"))
                return (self.trip / "pid").read_text()

            wait_for(lambda: reached() or command.process.poll() is not None)
            if struck := bool(fault and reached()):
                self._strike(fault, command)
        (self.trip / "go").touch()
        result = command.finish(None if struck else 0)
        assert "Traceback" not in result.err, result.err
        assert result.code in (0, 3, -signal.SIGKILL), result.err
        wait_for(lambda: not self._agents())
        self._passed = (self.trip / "stages").read_text().split()
        return struck

    def _strike(self, fault, command):
        if fault == "kill the agent":
            for pid in self._agents():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        elif fault == "cut the connection":
            self.lab.pve.cut_connections()
        else:
            with suppress(ProcessLookupError):
                command.signal(signal.SIGKILL)

    def _check(self, allowed, said, command):
        lab = self.lab
        assert self._current() in allowed
        assert (self.private / f"releases/{self._current()}.json").exists()
        for manifest in self.private.glob("releases/*.json"):
            for entry in json.loads(manifest.read_text())["files"].values():
                data = (self.private / "objects" / entry["sha256"]).read_bytes()
                assert hashlib.sha256(data).hexdigest() == entry["sha256"]
        assert len(self._jobs()) <= 1
        assert said <= self._logged()
        for name, data in self.outputs.items():
            assert lab.file(f"runs/tl/{name}").read_bytes() == data
            copy = lab.project / "here" / name
            assert not copy.exists() or copy.read_bytes() == data
        for folder in ("", "records", "releases", "objects"):
            descriptor = os.open(self.private / folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.close(descriptor)
        wait_for(lambda: not list(lab.pve.staging.iterdir()))
        if command in ("launch", "stop"):
            wait_for(lambda: (lab.status()["state"] == "running") == bool(self._jobs()))

    def _check_stop(self):
        assert self._jobs() == []
        assert self.lab.file("runs/tl/checkpoint").read_text() == "saved"

    def _check_launch(self):
        assert len(self._jobs()) == 1
        assert self.lab.file("runs/tl/checkpoint").read_text() == "saved"
        assert self.lab.file("runs/tl/version.txt").read_text() == str(self.version)
        assert [path.name for path in self.lab.file("runs/tl").glob("only_*")] == [
            f"only_{self.version}"
        ]
        assert f"launch {self.launches}." in self.lab.log()

    def _check_pull(self):
        here = self.lab.project / "here"
        files = (path for path in here.rglob("*") if path.is_file())
        assert {str(path.relative_to(here)): path.read_bytes() for path in files} == self.outputs

    def _current(self):
        return json.loads((self.private / "current.json").read_text())["release"]

    def _logged(self):
        """Each job's first line, which holds its pid, from every log."""
        logs = [*self.lab.file("").glob("*.log"), *self.lab.file("").glob("logs/*")]
        return {line for log in logs for line in log.read_text().splitlines()[:2]}

    def _agents(self):
        return self._in_the_container(b"i.readline()")

    def _jobs(self):
        return self._in_the_container(b"python3\0job.py")

    def _in_the_container(self, word):
        """The pids, as this machine knows them, of its processes with this in their arguments."""
        pids = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if word in (folder / "cmdline").read_bytes() and os.path.samefile(
                    folder / "root/workspace", self.lab.file("")
                ):
                    pids.append(int(folder.name))
        return pids


def draw(trials, count, seed):
    """Every stage once, with faults in turn; then more rounds, in which they move on by one."""
    dice = random.Random(seed)
    trials.stages("deploy")  # from the second deploy on, each prunes
    stages = [("deploy", PUSH)]
    for command in COMMANDS:
        stages += [(command, n + 1) for n in range(len(trials.stages(command)))]
    dice.shuffle(stages)
    drawn = []
    for number in range(count):
        turn, index = divmod(number, len(stages))
        drawn.append((*stages[index], FAULTS[(index + turn) % len(FAULTS)]))
    return drawn, len(stages)


def _in_a_rig(work, kind="container-openssh"):
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    lab = Lab(kind, folder)
    try:
        return work(Trials(lab))
    finally:
        lab.close()
        shutil.rmtree(folder)


def _run_share(kind, share):
    def work(trials):
        counts = Counter()
        for command, stage, fault in share:
            print(f"{kind}: {command}, stage {stage}, {fault}", flush=True)
            while not trials.run(command, stage, fault):
                stage -= 1
            counts[command] += 1
        return counts

    return _in_a_rig(work, kind)


def main(count=200, seed=0):
    if lacking := missing_for_rig():
        sys.exit(f"error: {lacking}")
    drawn, stages = _in_a_rig(lambda trials: draw(trials, count, seed))
    kinds = ["container-openssh", "container-fabric"] * 2
    shares = [drawn[start :: len(kinds)] for start in range(len(kinds))]
    with ProcessPoolExecutor(len(kinds)) as pool:
        counts = sum(pool.map(_run_share, kinds, shares), Counter())
    print(f"{counts.total()} trials over {stages} stages lost nothing: {dict(counts)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
