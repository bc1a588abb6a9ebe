"""A `sweep` for trials.py to break: it is queued whole or not at all, and no GPU is shared."""

import shutil
from collections import Counter

from tests.rig.waiting import wait_for

PREFIX = "sweep"
_VALUES = "12345"
_FREE_GPUS = 2
# Each trial holds a lock that stands for its GPU, until the check lets them all finish.
JOB = """
import fcntl, os, time

def note(event):
    with open("/root/sweep/events", "a") as events:
        events.write(f"{event} {os.environ['DFLASHCTL_TAG']} {gpu}\\n")

gpu = os.environ["CUDA_VISIBLE_DEVICES"]
lock = open(f"/root/sweep/gpu{gpu}", "a")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    note("shared")
note("began")
while not os.path.exists("/root/sweep/go"):
    time.sleep(0.02)
time.sleep(0.1)
note("ended")
"""


class SweepTrial:
    def __init__(self, lab, cli, number, odd):
        self._cli, self._folder, self._name = cli, lab.file("/root/sweep"), f"{PREFIX}{number}"
        self._tags, self._restarted = {f"{self._name}-{value}" for value in _VALUES}, False
        shutil.rmtree(self._folder, ignore_errors=True)
        self._events = lab.put("/root/sweep/events", "")
        flags = ["--tag", self._name, "--param", f"x={','.join(_VALUES)}", "--need-gpus", "1"]
        self.arguments = ["sweep", *flags, "--", "say:x is {x}.", "import:sweep_job", "exit:0"]

    def check_cut_short(self, result, restarted):
        # The worker withdraws what a killed agent has written, which takes it a moment.
        wait_for(lambda: restarted or self._states().keys() in (self._tags, set()))
        self._restarted, states = restarted, self._states()
        assert states.keys() == self._tags or not (states or result.code == 0), states
        assert {*states.values()} <= {"queued", "running", "lost"}, states
        assert states or not self._events.read_text(), "a trial runs that is not listed"

    def run_again(self):
        """A sweep that is there is refused, once what it has lost is resumed."""
        if "lost" in (states := self._states()).values():
            self._cli.run("resume", f"{self._name}-*")
        self._cli.run(*self.arguments, code=int(bool(states)))

    def check_finished(self):
        wait_for(lambda: Counter(self._states().values())["running"] == _FREE_GPUS)
        (self._folder / "go").touch()
        self._cli.run("wait", f"{self._name}-*", "--timeout", "2m")
        events = [line.split() for line in self._events.read_text().splitlines()]
        times = Counter((event, tag) for event, tag, _ in events)
        assert {gpu for *_, gpu in events} == set(map(str, range(_FREE_GPUS))), events
        for tag in self._tags:
            assert (times["shared", tag], times["ended", tag]) == (0, 1), events
            assert times["began", tag] <= (2 if self._restarted else 1), events
        assert self._states() == dict.fromkeys(self._tags, "succeeded")

    def _states(self):
        """The state of each trial's latest launch."""
        runs = self._cli.run("runs", "--json", "--limit", "30").json["runs"]
        return {run["tag"]: run["state"] for run in reversed(runs) if run["tag"] in self._tags}
