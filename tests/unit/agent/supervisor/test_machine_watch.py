"""The sampling over hours of a run's clock, with the stand-in for nvidia-smi and its process."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from dflashctl.agent.health.machine import with_machine_findings
from dflashctl.agent.health.supervisor_state import initial_state
from dflashctl.agent.supervisor import machine_watch
from dflashctl.agent.system import nvidia
from tests.rig.proxmox import STAND_INS
from tests.rig.waiting import wait_for


class Machine:
    def __init__(self, folder):
        self.folder, self.now, self.notices = folder, 0, 0
        self.state = initial_state(0)
        run = SimpleNamespace(
            now=lambda: self.now,
            disks=list,
            job=lambda _: set(),
            tag="tl",
            workspace=SimpleNamespace(tag_folder=lambda _: folder),
        )
        self.watch = machine_watch.MachineWatch(run, {"env": {}, "place": {"in_container": False}})
        self.watch.begin_attempt(self.state)

    def put(self, **scenario):
        (self.folder / "gpus.json").write_text(json.dumps(scenario))

    def press(self, percent):
        (self.folder / "memory.pressure").write_text(f"full avg10={percent}.00 avg60=0.00\n")

    def run(self, seconds, stride=1):
        """Step on, and return the ids of the findings. A reading takes none of the run's time."""
        for _ in range(0, seconds, stride):
            self.now += stride
            progress = {"eta_seconds": None}
            evidence = SimpleNamespace(last_progress=self.now, progress=progress, finished=False)
            self.watch.look(evidence, final=False)
            while self.watch._sampler.busy:
                self.watch._take_reading(self.watch._sampler, timeout=1)
            self.notices += self.watch.take_news()
        return [found["id"] for found in with_machine_findings([], self.state, "running")]

    def calls(self):
        return len((self.folder / "calls").read_text().split())


@pytest.fixture
def start(tmp_path, monkeypatch):
    shutil.copy(STAND_INS / "nvidia-smi", tmp_path)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(machine_watch, "memory_cgroup", lambda: [tmp_path])
    machines = []

    def start(**scenario):
        machines.append(Machine(tmp_path))
        machines[0].put(**scenario)
        return machines[0]

    yield start
    machines[0].watch._sampler.close()


def card(used):
    return [{"index": 0, "memory.used": used, "memory.total": 80000}]


def test_pressure_counts_once_it_lasts_and_is_told_once_an_hour(start):
    machine = start()
    machine.press(40)
    assert machine.run(10) == []
    machine.press(0)
    machine.run(1)
    for _ in range(3):
        machine.press(40)
        assert (machine.run(10), machine.run(10)) == ([], ["memory-pressure"])
        machine.press(0)
        assert (machine.run(10), machine.run(10)) == (["memory-pressure"], [])
    assert machine.notices == 1
    machine.run(3600, stride=600)
    machine.press(40)
    machine.run(20)
    assert (machine.notices, machine.calls()) == (2, 1)  # a host with no GPU is asked once


def test_a_leak_is_told_once_from_one_reading_a_minute(start):
    machine, said = start(), []
    for minute in range(20):
        machine.put(gpus=card(40000 + 2000 * min(minute, 14)))
        said.append(machine.run(60, stride=4))
    assert (said[5], said[14], said[19]) == ([], ["gpu-memory-growing"], [])
    assert (machine.notices, machine.calls()) == (1, 23)


def test_no_nvidia_smi_is_started_beside_one_that_cannot_be_killed(start, monkeypatch):
    killpg = os.killpg
    monkeypatch.setattr(nvidia, "_TIMEOUT", 1)
    monkeypatch.setattr(os, "killpg", lambda *_: None)
    machine = start(hang=30)
    try:
        assert machine.run(300, stride=60) == ["gpu-unresponsive"]
        assert machine.calls() == 1
    finally:
        for pid in (machine.folder / "calls").read_text().split():
            killpg(int(pid), 9)
    machine.put(gpus=card(1))
    wait_for(lambda: machine.run(60, stride=60) == [])


def test_without_a_driver_nvidia_smi_is_asked_again_only_once_the_job_has_a_gpu(start):
    machine = start(exit=9, says="NVIDIA-SMI has failed because it couldn't communicate")
    assert (machine.run(600, stride=60), machine.calls()) == ([], 1)
    machine.put(gpus=[{"lost": "GPU0: 0000:02:00.0"}])
    machine.watch._gpus.opened.add(0)
    assert machine.run(120, stride=60) == ["gpu-lost"]
