"""Each thing that a host lacks is named, with the command that mends it."""

import sys

from tests.rig.kinds import in_container, on, on_both_transports
from tests.rig.proxmox import STOPPED_CONTAINER


def uninstall(lab, program):
    lab.sh(
        "mkdir /dev/shm/upper /dev/shm/work && mount -t overlay overlay "
        "-o lowerdir=/usr/bin,upperdir=/dev/shm/upper,workdir=/dev/shm/work /usr/bin && "
        f"rm /usr/bin/{program}"
    )


@on_both_transports
def test_a_container_that_is_stopped_or_unknown(lab):
    lab.configure(container=STOPPED_CONTAINER)
    assert lab.run("status", code=3).err.endswith(
        "error: container 201 on pve is stopped\n  start it with: ssh pve pct start 201\n"
    )
    lab.configure(container=999)
    assert "ls /etc/pve/nodes/*/lxc/999.conf" in lab.run("status", code=3).err


@on("container-openssh", "container-here")
def test_a_machine_with_no_pct(lab):
    (lab.folder / "sbin/pct").unlink()
    assert " pct " in lab.run("status", code=3).err


@on_both_transports
def test_a_user_who_is_not_root(lab):
    lab.configure(ssh="alice@pve")
    assert "set `sudo: true`" in lab.run("deploy", code=3).err
    lab.configure(sudo=True)
    assert "NOPASSWD" in lab.run("deploy", code=3).err
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write(f"alice ALL=(root) NOPASSWD: {lab.folder}/sbin/pct\n")
    assert lab.launch(flags=["--json"]).json["state"] == "running"
    assert [call[0] for call in lab.pve.pct_calls()] == ["exec", "push"]


@in_container
def test_no_tmux(lab):
    uninstall(lab, "tmux")
    assert lab.launch(code=3).err.endswith(
        "error: tmux is not installed\n"
        "  install it with: ssh pve pct exec 200 -- apt-get update && "
        "ssh pve pct exec 200 -- env -u TMPDIR apt-get install -y tmux\n"
    )


@on_both_transports
def test_no_python3_unless_the_jobs_own_can_stand_in(lab):
    uninstall(lab, "python3")
    assert "200 -- env -u TMPDIR apt-get install -y python3\n" in lab.run("deploy", code=3).err
    lab.configure(python=sys.executable)
    assert lab.launch(flags=["--json"]).json["state"] == "running"


@in_container
def test_no_torch(lab):
    lab.write("train.py", "import torch\n")
    lab.configure(command="python3 -S train.py")
    assert "bin/python3 -m pip install torch" in lab.launch(flags=["--wait"], code=1).out


@in_container
def test_no_python_without_its_3(lab):
    lab.configure(command="no-such-python train.py")
    result = lab.launch(code=1)
    assert "no-such-python: command not found" in result.err
    assert "write `python3`" in result.out


@on("ssh-openssh")
def test_the_agent_runs_on_python_3_9(lab, oldest_python):
    (lab.folder / "bin/python3").symlink_to(oldest_python)
    lab.set_gpus(gpus=[{"index": 0}])
    lab.put(f"{lab.home}/cache/old/kernel", "")
    lab.configure(copy_to="~/fixed", links={"data": "/usr"}, clear=["~/cache"])
    lab.launch("checkpoint", flags=["--wait"])
    assert oldest_python.rpartition("/")[0] in lab.sh(
        "readlink /proc/$(tmux list-panes -t =train: -F '#{pane_pid}')/exe"
    )
    lab.launch("thread:drafter-0", flags=["--fresh", "--wait"], code=1)
    assert "drafter-0 broke" in lab.run("watch", "--once", "--grep", "Error", code=1).out
    assert lab.run("stop", "--json").json["state"] == "stopped"
