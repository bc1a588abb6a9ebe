"""Break a command at one of its stages, and check that nothing is lost.

A trial is a command, a stage (see tripwire.py) and a fault. trial_plan.py draws them.
"""

import fcntl
import hashlib
import itertools
import json
import os
import random
import shutil
import signal
import time
from contextlib import ExitStack, suppress

from tests.rig import push_trial, rm_trial, sweep_trial
from tests.rig.forked_cli import ForkedCli
from tests.rig.queue_line import QueueLine
from tests.rig.systemd import SystemdProxmox
from tests.rig.waiting import wait_for

COMMANDS = ("deploy", "launch", "stop", "rollback", "pull")
# These commands bring their own files and checks.
OWN_TRIALS = {"push": push_trial.PushTrial, "sweep": sweep_trial.SweepTrial, "rm": rm_trial.RmTrial}
FAULTS = ("kill the agent", "cut the connection", "kill the CLI")
# These, and the command `resume`, need the container with systemd.
RESTARTS = ("reboot", "cut the power")
HOST_FAULTS = (*RESTARTS, "freeze")
PUSH = 0  # the stage at which the bundle waits on the Proxmox host
_STOP_TIMEOUT = 5
_FREEZE_SECONDS = _STOP_TIMEOUT + 1  # as a backup outlasts any deadline


class Trials:
    """The commands act on the tag `tl`. Under systemd, a run and its queue stand by.

    GPUs 0 and 1 are free for a sweep. `tl` has GPU 2 and the queue GPU 3, which always look busy.
    """

    def __init__(self, lab):
        self.lab, self.private = lab, lab.file(".dflashctl")
        self.cli, self.trip = ForkedCli(lab), lab.file("/trip")
        self.version, self.launches, self._numbers = 0, 0, itertools.count(1)
        self.outputs = {"out/model": random.Random(0).randbytes(3_500_000), "out/notes": b"kept"}
        lab.configure(
            keep_releases=2,
            stop_timeout=_STOP_TIMEOUT,
            clear="/tmp/cache",
            exclude=["*.yaml", "here"],
        )
        lab.set_gpus(
            gpus=[{"index": index, "memory.used": 5000 * (index > 1)} for index in range(4)]
        )
        lab.write("sweep_job.py", sweep_trial.JOB)
        self._edit()
        self.cli.run("deploy")
        for name, data in self.outputs.items():
            lab.put(f"runs/tl/{name}", data)
        self.line = QueueLine(lab, self.cli) if isinstance(lab.pve, SystemdProxmox) else None

    def close(self):
        self.cli.close()

    def stages(self, command):
        """Their names, from a run that nothing disturbs."""
        self.run(command, -1, None)
        return self.passed

    def run(self, command, stage, fault):
        """Returns whether the fault struck. A command may take fewer stages than it did before."""
        self._odd = stage % 2
        self.lab.configure(smoke="sleep 0.1" if command == "smoke" else None)
        command, own = "launch" if command == "smoke" else command, None
        if command in OWN_TRIALS:
            self._prepare_stop()  # so that a live run stands by
            own = OWN_TRIALS[command](self.lab, self.cli, next(self._numbers), self._odd)
            arguments, allowed = own.arguments, [self._current()]
        else:
            arguments, allowed = getattr(self, f"_prepare_{command}")()
        said, jobs = self._logged(), self._jobs_by_tag()
        starts = self.line and self.line.starts()
        struck, result = self._disturb(arguments, stage, fault)
        self._restarted = fault if struck and fault in RESTARTS else None
        self._check(allowed, said, command)
        if own:
            own.check_cut_short(result, bool(self._restarted))
        if self._restarted:
            self._recover(command, result, "tl" in jobs)
        elif command != "resume":
            self._check_untouched(jobs, command)
        if fault:
            own.run_again() if own else self.cli.run(*arguments)
        if own:
            own.check_finished()
        if self.line:
            self._check_line(starts, command)
        self._check(allowed[-1:], said, command)
        getattr(self, f"_check_{command}", lambda: None)()
        return struck

    def _prepare_deploy(self):
        old = self._current()
        self._edit()
        return ["deploy"], [old, self.cli.run("deploy", "--dry-run", "--json").json["release"]]

    def _prepare_rollback(self):
        earlier = self._current()
        self._edit()
        self.cli.run("deploy")
        return ["rollback", earlier], [self._current(), earlier]

    def _prepare_launch(self):
        self._prepare_stop()
        self._edit()
        self.cli.run("deploy")
        self.lab.put("/tmp/cache/kernel", "")
        return self._launch(), [self._current()]

    def _prepare_stop(self):
        if not self._jobs():
            self.cli.run(*self._launch())
        self.lab.wait_for_log("launch ")  # from then on, it saves at SIGTERM
        self.lab.file("runs/tl/checkpoint").unlink(missing_ok=True)
        return ["stop", "--tag", "tl"], [self._current()]

    def _prepare_pull(self):
        shutil.rmtree(self.lab.project / "here", ignore_errors=True)
        return ["pull", "out", "--tag", "tl", "--to", "here"], [self._current()]

    def _prepare_resume(self):
        if self._jobs():
            self.cli.run("stop", "--tag", "tl")
        self._restart(RESTARTS[self._odd])
        self._check_lost(RESTARTS[self._odd])
        return ["resume"], [self._current()]

    def _launch(self):
        self.launches += 1
        job = ["checkpoint", f"say:launch {self.launches}."]
        return ["launch", "--tag", "tl", "--session", "train", "--gpus", "2", "--", *job]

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
            self.cli.start(*arguments, stage=stage)

            def reached():
                if stage == PUSH:
                    return list(lab.pve.staging.glob("*/bundle"))
                return (self.trip / "pid").read_text()

            wait_for(lambda: reached() or self.cli.ended())
            if struck := bool(fault and reached()):
                self._strike(fault)
        (self.trip / "go").touch()
        result = self.cli.finish(None if struck else 0)
        assert result.code in (0, 3, -signal.SIGKILL), f"exit {result.code}\n{result.err}"
        wait_for(lambda: not self._agents())
        self.passed = (self.trip / "stages").read_text().split()
        return struck, result

    def _strike(self, fault):
        pve = self.lab.pve
        if fault == "kill the agent":
            pve.run("bash", "-c", f"kill -9 {' '.join(self._agents())} 2>/dev/null || true")
        elif fault == "cut the connection":
            pve.cut_connections()
        elif fault == "kill the CLI":
            self.cli.kill()
        elif fault == "freeze":
            pve.freeze_container()
            (self.trip / "go").touch()
            time.sleep(_FREEZE_SECONDS)
            pve.thaw_container()
        else:
            self._restart(fault)

    def _restart(self, how):
        if how == "reboot":
            self.lab.pve.reboot_from_inside()
        else:
            self.lab.pve.reboot_container()

    def _check_lost(self, how):
        assert self._jobs_by_tag() == {}
        self.line.check("lost", "lost", "lost")
        if how == "reboot":
            self.line.check_it_saved()

    def _recover(self, command, result, was_running):
        """After the fault has restarted the container, `resume` brings back what was lost."""
        if command == "resume":
            assert self._state(self.line.tags[0]) == "lost"
        else:
            self._check_lost(self._restarted)
        # Only a command that was cut short while it stopped `tl` leaves its fate open.
        if command not in ("launch", "stop"):
            expected = [was_running]
        else:
            expected = [False] if (command, result.code) == ("stop", 0) else [False, True]
        lost = self.launches > 0 and self._state("tl") == "lost"
        assert lost or False in expected, "a run that the restart ended is not lost"
        self.cli.run("resume")
        running = self.launches > 0 and self._state("tl") in ("running", "queued")
        assert running in expected, f"after resume, tl is {self._state('tl')}"
        if running:
            wait_for(lambda: self._jobs() and "launch " in self.lab.log())

    def _check_untouched(self, jobs, command):
        now = self._jobs_by_tag()
        for tag in (jobs | now).keys() - ({"tl"} if command in ("launch", "stop") else set()):
            assert now.get(tag) == jobs.get(tag), f"{jobs} became {now}"

    def _check_line(self, starts, command):
        line, head = self.line, self.line.tags[0]
        if not self._restarted and command != "resume":
            line.check("running", "queued", "queued")
            assert line.starts() == starts
            return
        wait_for(lambda: head in self._jobs_by_tag())
        line.wait_until_running()
        jobs = self._jobs_by_tag()
        assert self.cli.run("resume", "--json").json["resumed"] == []
        line.check("running", "queued", "queued")
        self._check_untouched(jobs, "resume")
        assert jobs.keys() - {"tl"} == {head}
        # A `resume` may have started the job before the container went down again.
        most = 2 if self._restarted and command == "resume" else 1
        assert line.starts() in [starts | {head: starts[head] + n} for n in (1, most)]
        line.advance()

    def _check(self, allowed, said, command):
        lab = self.lab
        assert self._current() in allowed
        assert (self.private / f"releases/{self._current()}.json").exists()
        for manifest in self.private.glob("releases/*.json"):
            for entry in json.loads(manifest.read_text())["files"].values():
                data = (self.private / "objects" / entry["sha256"]).read_bytes()
                assert hashlib.sha256(data).hexdigest() == entry["sha256"]
        jobs = self._jobs_by_tag()
        assert all(len(pids) == 1 for pids in jobs.values()), f"a job runs twice: {jobs}"
        assert said <= self._logged(), f"the logs lost {said - self._logged()}"
        for name, data in self.outputs.items():
            assert lab.file(f"runs/tl/{name}").read_bytes() == data
            copy = lab.project / "here" / name
            assert not copy.exists() or copy.read_bytes() == data
        # A queue worker takes them for a moment.
        folders = [self.private / name for name in ("", "records", "releases", "objects")]
        wait_for(lambda: all(map(_unlocked, folders)))
        wait_for(lambda: not list(lab.pve.staging.iterdir()))
        if command in ("launch", "stop"):
            wait_for(lambda: (self._state("tl") == "running") == bool(self._jobs()))

    def _check_stop(self):
        assert self._jobs() == []
        self._check_checkpoint()

    def _check_launch(self):
        assert len(self._jobs()) == 1
        self._check_checkpoint()
        assert self.lab.file("runs/tl/version.txt").read_text() == str(self.version)
        assert [path.name for path in self.lab.file("runs/tl").glob("only_*")] == [
            f"only_{self.version}"
        ]
        self.lab.wait_for_log(f"launch {self.launches}.")
        wait_for(lambda: not list(self.private.glob("scratch/*")))  # of a smoke test
        wait_for(lambda: not self._in_the_container(b"scratch"))

    def _check_checkpoint(self):
        if self._restarted != "cut the power":
            assert self.lab.file("runs/tl/checkpoint").read_text() == "saved"

    def _check_resume(self):
        assert self._jobs() == [], "a run that was stopped on purpose is back"

    def _check_pull(self):
        here = self.lab.project / "here"
        files = (path for path in here.rglob("*") if path.is_file())
        assert {str(path.relative_to(here)): path.read_bytes() for path in files} == self.outputs

    def _state(self, tag):
        return self.cli.run("status", "--json", "--tag", tag, code=None).json["state"]

    def _current(self):
        return json.loads((self.private / "current.json").read_text())["release"]

    def _logged(self):
        """Each job's first lines, which hold its pid, from every log that `rm` is not to take."""
        logs = [*self.lab.file("").glob("*.log"), *self.lab.file("").glob("logs/*")]
        logs = [log for log in logs if not log.name.startswith(f"train_{rm_trial.PREFIX}")]
        return {line for log in logs for line in log.read_text().splitlines()[:2]}

    def _agents(self):
        return [process.name for process in self._in_the_container(b"i.readline()")]

    def _jobs(self):
        return self._jobs_by_tag().get("tl", [])

    def _jobs_by_tag(self):
        jobs = {}
        for process in self._in_the_container(b"python3\0job.py"):
            with suppress(OSError):
                tag = (process / "cwd").readlink().name
                if not tag.startswith(sweep_trial.PREFIX):  # those come and go by themselves
                    jobs.setdefault(tag, []).append(process.name)
        return jobs

    def _in_the_container(self, word):
        """Its processes with this in their arguments, as folders of the Proxmox host's /proc."""
        found = []
        for folder in self.lab.pve.proc.glob("[0-9]*"):
            with suppress(OSError):
                if word in (folder / "cmdline").read_bytes() and os.path.samefile(
                    folder / "root/workspace", self.lab.file("")
                ):
                    found.append(folder)
        return found


def _unlocked(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
