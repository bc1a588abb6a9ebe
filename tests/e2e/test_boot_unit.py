"""`on_reboot: resume`, under real systemd, with no laptop connected."""

import json
import re
import shutil
import subprocess
import sys
import time

from tests.e2e.test_resume import as_if_launched_by_0_2_0
from tests.e2e.test_shutdown import assert_saved_after_one_signal, start_saver
from tests.rig.kinds import in_container, under_systemd, under_systemd_as_a_user
from tests.rig.notices import RECORD, kinds, notices
from tests.rig.waiting import wait_for
from tests.trainer import tiny

TOKEN = "tok-3f9a1c77"


def install(lab, **settings):
    lab.configure(**{"on_reboot": "resume", "notify": RECORD, **settings})
    return lab.run("setup", "--yes", "--no-environment")


def units(lab, folder="/etc/systemd/system"):
    return sorted(path.name for path in lab.file(folder).rglob("dflashctl-*"))


def check(lab):
    checks = lab.run("doctor", "--json", code=None).json["checks"]
    return next(one for one in checks if one["id"] == "on-reboot")


def wait_until_the_unit_is_done(lab):
    wait_for(lambda: lab.sh("systemctl show -P SubState 'dflashctl-*'").strip() == "exited")


@under_systemd
def test_the_trainer_ends_with_the_weights_of_an_unbroken_run_and_its_queue_follows(lab):
    shutil.copytree(tiny.ROOT / "trainer", lab.project / "trainer")
    tiny.make_target(lab.project / "target")
    tiny.write_rows(lab.project / "rows.jsonl", tiny.PAIRS)
    job = tiny.Job("target", "rows.jsonl", "out")
    training = ["-m", "trainer", *job.arguments(steps=120, checkpoint_every=10)]
    install(lab, command="python", python=sys.executable, env={"OMP_NUM_THREADS": "1"})
    lab.launch(*training, tag="unbroken")
    lab.run("watch")
    lab.launch(*training)
    for tag in ("second", "third"):
        lab.launch("job.py", "exit:0", tag=tag, flags=["--after"])

    def steps():
        return [int(step) for step in re.findall(r"step=(\d+)/", lab.log())]

    wait_for(steps, 120)
    lab.pve.reboot_from_inside()
    notices(lab, 3)
    wait_for(lambda: len(steps()) > 12, 120)
    lab.pve.reboot_container()
    wait_for(lambda: notices(lab)[-1]["tag"] == "third", 200)

    assert [(notice["tag"], notice["state"]) for notice in notices(lab)[1:]] == [
        *[("tl", state) for state in ("lost", "running", "running", "succeeded")],
        ("second", "succeeded"),
        ("third", "succeeded"),
    ]
    assert 10 < steps()[0] < 120
    resumed, unbroken = (job.weights(lab.file(f"runs/{tag}/out")) for tag in ("tl", "unbroken"))
    assert resumed == unbroken != []


@under_systemd
def test_the_unit_is_installed_only_when_asked_for_and_can_be_removed(lab):
    install(lab, on_reboot="lost")
    assert units(lab) == []
    lab.configure(on_reboot="resume")
    assert "will not resume at boot: its systemd unit is not installed" in lab.launch().err
    assert check(lab)["state"] == "error"
    assert "install the systemd unit /etc/systemd/system/" in install(lab).out
    assert check(lab)["state"] == "ok"
    assert "nothing to do" in install(lab).out
    assert "will not resume" not in lab.launch().err
    lab.pve.reboot_container()
    wait_for(lambda: notices(lab)[-1]["state"] == "running")  # now it is in the unit's cgroup

    assert "remove the systemd unit" in install(lab, on_reboot="lost").out

    assert units(lab) == []
    assert lab.status()["state"] == "running"
    lab.pve.reboot_from_inside()
    assert lab.status()["state"] == "lost"


@under_systemd
def test_a_shutdown_waits_for_the_save_and_spares_the_pipe_that_it_needs(lab):
    lab.put("/etc/systemd/system.conf.d/short.conf", "[Manager]\nDefaultTimeoutStopSec=1\n")
    lab.pve.reboot_container()
    start_saver(lab, 4, 'python3 saver.py "$@" | tee copy.log')
    install(lab)  # under a live run, which it then covers
    lab.launch("0", tag="next", flags=["--after"])

    lab.pve.shut_down_container()

    assert_saved_after_one_signal(lab)
    assert [notice["state"] for notice in notices(lab)] == ["lost"]
    assert lab.log("next") == ""
    lab.pve.start_container()
    assert (notices(lab, 2)[1]["state"], kinds(notices(lab)[1])) == ("running", ["resumed"])
    wait_for(lambda: lab.status("--tag", "next")["state"] == "queued")
    lab.pve.reboot_container()
    assert [(n["tag"], n["state"]) for n in notices(lab, 3)[2:]] == [("tl", "running")]


@under_systemd
def test_it_waits_for_the_gpu_driver_and_a_stop_meanwhile_stands(lab):
    gpus = [{"index": 0}, {"index": 1}]
    lab.set_gpus(gpus=gpus)
    install(lab)
    lab.launch(tag="a")
    lab.launch(tag="b", flags=["--session", "other"])
    lab.set_gpus(exit=9, says="NVIDIA-SMI has failed because it couldn't communicate")
    lab.pve.reboot_container()
    lab.run("stop", "--tag", "b")
    lab.set_gpus(gpus=gpus[:1])
    time.sleep(3)
    assert (lab.status("--tag", "a")["state"], notices(lab)) == ("lost", [])

    lab.set_gpus(gpus=gpus)

    wait_until_the_unit_is_done(lab)
    assert [notice["tag"] for notice in notices(lab, 1)] == ["a"]
    assert lab.status("--tag", "b")["state"] == "lost"


@under_systemd
def test_a_boot_loop_ends(lab):
    install(lab)
    lab.launch("hold")
    lab.launch(tag="next", flags=["--after"])
    for boots in range(1, 5):
        lab.pve.reboot_container()
        wait_until_the_unit_is_done(lab)
        told = notices(lab, boots)

    assert [notice["state"] for notice in told] == ["running", "running", "running", "lost"]
    assert "keeps going down" in told[-1]["text"]
    assert kinds(lab.status("--tag", "tl")) == ["lost", "not-resumed", "resumed"]
    assert [s["state"] for s in lab.run("resume", "--json").json["resumed"]] == [
        "running",
        "queued",
    ]


@under_systemd
def test_secrets_come_from_env_file_or_the_run_stays_lost(lab):
    lab.env["TOKEN"] = TOKEN
    install(lab, env={"TOKEN": "${TOKEN}"})
    assert "it takes TOKEN from the laptop" in lab.launch(tag="a").err
    lab.put("/root/secrets.env", "TOKEN=from-the-file\n", 0o600)
    lab.configure(env_file="/root/secrets.env")
    assert "will not resume" not in lab.launch("env:TOKEN", flags=["--session", "other"]).err

    lab.pve.reboot_container()

    told = {notice["tag"]: notice for notice in notices(lab, 2)}
    assert "it took TOKEN from the laptop" in told["a"]["text"]
    lab.wait_for_log("TOKEN=from-the-file")
    assert (
        lab.sh(f"grep -rl {TOKEN} /etc /var /root/.[a-b]* /workspace/.dflashctl", check=False) == ""
    )
    assert TOKEN not in json.dumps(told)


@under_systemd
def test_the_queue_stays_behind_a_run_that_an_earlier_version_launched(lab):
    lab.launch()
    as_if_launched_by_0_2_0(lab)
    install(lab)
    lab.launch(tag="next", flags=["--after"])

    lab.pve.reboot_container()

    assert "it comes after tl, which was not resumed" in notices(lab, 1)[0]["text"]
    assert [s["tag"] for s in lab.run("resume", "--json").json["resumed"]] == ["tl", "next"]


@under_systemd
def test_nothing_that_another_user_can_write_is_run(lab):
    lab.sh("chmod 777 /workspace")
    lab.configure(on_reboot="resume")
    assert "chmod go-w /workspace" in check(lab)["fix"]
    lab.sh("chmod 755 /workspace")
    lab.put("/root/secrets.env", "", 0o666)
    install(lab, env_file="/root/secrets.env")
    assert "will not resume at boot: another user can write" in lab.launch().err

    lab.pve.reboot_container()
    assert "another user can write /root/secrets.env" in notices(lab, 1)[0]["text"]

    lab.sh("chmod 600 /root/secrets.env; chmod 777 /workspace")
    lab.pve.reboot_container()
    wait_until_the_unit_is_done(lab)
    assert "another user can write /workspace" in lab.sh("journalctl -b -u 'dflashctl-*'")
    assert (lab.status()["state"], len(notices(lab))) == ("lost", 1)


@under_systemd_as_a_user
def test_a_user_who_is_not_root_gets_a_unit_of_their_own(lab):
    lab.configure(workspace='~/my "100%" $HOME')
    lab.workspace = f'{lab.scratch}/my "100%" $HOME'
    lab.sh("sed -i '1i umask 002' ~/.bashrc", check=True)  # as on Ubuntu
    lab.configure(on_reboot="resume")
    refused = lab.run("setup", "--yes", "--no-environment", code=3).err  # there is no polkit
    as_root = refused.strip().partition("run this there as root, and then setup again: ")[2]
    subprocess.run([*lab.pve.in_container(), "sh", "-c", as_root], check=True)
    install(lab)
    assert units(lab, f"{lab.scratch}/.config/systemd/user")
    assert units(lab) == []
    start_saver(lab)
    assert lab.file("runs/tl").stat().st_mode & 0o020

    lab.pve.shut_down_container()
    assert_saved_after_one_signal(lab)
    lab.pve.start_container()

    assert [notice["state"] for notice in notices(lab, 2)] == ["lost", "running"]
    wait_for(lab.pids)
    assert lab.sh(f"stat -c %U /proc/{lab.pids()[0]}") == "alice\n"


@in_container
def test_a_host_with_no_systemd_is_told_what_to_do_instead(lab):
    lab.configure(on_reboot="resume")
    assert "does not run systemd" in lab.launch().err
    assert "dflashctl resume" in lab.run("setup", "--yes", "--no-environment", code=3).err
