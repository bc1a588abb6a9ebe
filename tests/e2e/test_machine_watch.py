"""A GPU that is lost and a disk that fills, at a launch and while the job runs."""

import json

import pytest

from tests.rig.kinds import in_container
from tests.rig.waiting import wait_for

WELL = [{"index": 0, "uuid": "GPU-a"}, {"index": 1, "uuid": "GPU-b"}]
ONE_LOST = [WELL[0], {"lost": "GPU1: 0000:02:00.0"}]
QUOTE = "Unable to determine the device handle for GPU1: 0000:02:00.0: Unknown Error"
FILLER = """
import os, sys, time
os.chdir("out")
kept = int(sys.argv[1])
with open("download", "wb") as file:
    file.write(bytes(60_000_000))
for step in range(1, 10**6):
    print(f"step={step} loss=1.0")
    if step % 5 == 0 and not os.path.exists("enough"):
        with open(f"checkpoint{step // 5}", "wb") as file:
            file.write(bytes(int(sys.argv[2])))
        if step // 5 > kept:
            os.remove(f"checkpoint{step // 5 - kept}")
    time.sleep(0.1)
"""


def kinds(status):
    return [(found["id"], found["severity"]) for found in status["findings"]]


def notices(lab, tag="tl"):
    file = lab.file(f"runs/{tag}/notices")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("code", [0, 15])
def test_gpus_and_doctor_name_a_lost_card_among_others(lab, code):
    lab.set_gpus(gpus=ONE_LOST, exit=code)
    report = lab.run("gpus", "--json").json
    assert [gpu["fault"] for gpu in report["gpus"]] == [None, QUOTE]
    assert f"warning: GPU 1 reports '{QUOTE}'" in " ".join(lab.run("gpus").out.split())
    assert QUOTE in lab.run("doctor", "--json", code=3).out


def test_doctor_does_not_take_a_lost_card_for_none(lab):
    lab.set_gpus(gpus=ONE_LOST[1:])
    said = lab.run("doctor", "--json", code=3).out
    assert (QUOTE in said, "there is no NVIDIA GPU" in said) == (True, False)


def test_a_launch_that_would_get_a_lost_card_stops_nothing(lab):
    before = lab.launch(flags=["--gpus", "0", "--json"]).json["run"]
    lab.set_gpus(gpus=ONE_LOST[1:])
    assert QUOTE in lab.run("launch", "--gpus", "0", code=3).err
    assert "CUDA_VISIBLE_DEVICES" in lab.run("launch", "--tag", "new", code=3).err
    lab.set_gpus(gpus=ONE_LOST)
    assert QUOTE in lab.run("launch", "--gpus", "0,1", code=3).err
    assert "add --gpus 0" in lab.run("launch", "--tag", "new", code=3).err
    lab.configure(env={"CUDA_VISIBLE_DEVICES": "GPU-b"})
    assert QUOTE in lab.run("launch", "--tag", "new", code=3).err
    assert (lab.status()["run"], lab.status()["state"]) == (before, "running")

    lab.run("launch", "--gpus", "0")
    lab.set_gpus(gpus=ONE_LOST[1:])
    lab.configure(env={"CUDA_VISIBLE_DEVICES": ""})
    lab.run("launch", "--tag", "new")


def test_a_card_that_is_lost_under_a_live_run(lab):
    lab.set_gpus(gpus=WELL)
    lab.configure(notify="cat >>notices")
    lab.launch(tag="other", flags=["--gpus", "0", "--session", "other"])
    lab.launch(flags=["--gpus", "1"])
    lab.set_gpus(gpus=ONE_LOST)
    [notice] = wait_for(lambda: notices(lab))
    assert (notice["state"], kinds(notice)) == ("running", [("gpu-lost", "warning")])
    assert QUOTE in notice["text"]
    wait_for(lambda: kinds(lab.status("--tag", "tl")) == kinds(notice))
    assert (kinds(lab.status("--tag", "other")), notices(lab, "other")) == ([], [])


@pytest.mark.parametrize(("gpu", "restarts"), [("1", 0), ("0", 1)])
def test_a_job_that_dies_of_its_lost_card_is_not_restarted(lab, gpu, restarts):
    lab.set_gpus(gpus=WELL)
    lab.configure(restarts=1)
    crash = "raise:CUDA error: unspecified launch failure"
    lab.launch("steps:5", "first:hold", crash, flags=["--gpus", gpu])
    lab.set_gpus(gpus=ONE_LOST)
    lab.release_job()
    status = lab.wait_for_state("failed")
    assert status["restarts"] == restarts
    assert (kinds(status)[0] == ("gpu-lost", "error")) == (not restarts)
    assert (QUOTE in json.dumps(status)) == (not restarts)


def test_a_hung_nvidia_smi_is_no_part_of_the_run(lab):
    lab.set_gpus(gpus=WELL)
    lab.launch("train", "exit:0")
    lab.set_gpus(hang=600)
    (calls := lab.folder / "bin/calls").touch()
    [pid] = wait_for(lambda: calls.read_text().split())
    lab.release_job()
    lab.wait_for_state("succeeded")
    assert lab.alive(pid)


def test_a_job_that_fails_while_nvidia_smi_hangs(lab):
    lab.set_gpus(gpus=WELL)
    lab.launch("train", "exit:3")
    lab.set_gpus(hang=600)
    lab.release_job()
    status = lab.wait_for_state("failed")
    assert kinds(status) == [("exit-code", "error"), ("gpu-unresponsive", "warning")]


@in_container
def test_a_disk_that_fills_is_told_in_time_and_one_with_rotated_checkpoints_is_not(lab):
    lab.sh("mkdir /big /small; for d in /big /small; do mount -t tmpfs -o size=100m x $d; done")
    lab.write("filler.py", FILLER)
    for tag, folder, kept, size in (("rotates", "/small", 2, 8), ("fills", "/big", 9999, 1)):
        command = "python3 filler.py"
        lab.configure(command=command, links={"out": folder}, notify="cat >>notices")
        lab.launch(str(kept), f"{size}000000", tag=tag, flags=["--session", tag])

    [notice] = wait_for(lambda: notices(lab, "fills"))
    lab.sh("touch /big/enough")
    assert (notice["state"], kinds(notice)) == ("running", [("disk-filling", "warning")])
    assert "the disk at /big will be full within a minute" in notice["text"]
    assert int(lab.sh("df --output=avail -B1 /big | tail -1")) > 10_000_000
    wait_for(lambda: not kinds(lab.status("--tag", "fills")))
    assert (len(notices(lab, "fills")), notices(lab, "rotates")) == (1, [])
    assert lab.status("--tag", "rotates")["state"] == "running"
