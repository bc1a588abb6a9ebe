"""The rig is the container that the other tests take it for, and leaves nothing behind."""

import subprocess
import sys

from tests.rig.kinds import in_container, in_privileged_too, on, under_systemd
from tests.rig.pair import ADDRESSES, Pair
from tests.rig.proxmox import CONTAINER, MAPPED_ROOT
from tests.rig.waiting import wait_for


@in_privileged_too
def test_only_the_privileged_containers_root_owns_what_the_hosts_root_owns(lab, request):
    (lab.folder / "disk").mkdir()
    lab.pve.bind(lab.folder / "disk", "/mnt/disk")
    lab.put("notes", "")
    found = lab.sh("awk '{print $2}' /proc/self/uid_map; stat -c %u /mnt/disk /workspace/notes")
    privileged = request.node.callspec.id == "container-privileged"
    assert found.split() == (["0", "0", "0"] if privileged else [str(MAPPED_ROOT), "65534", "0"])


@in_container
def test_sshd_has_a_real_hosts_limit_and_takes_the_laptops_locale(lab):
    ssh = ["env", "LANG=de_DE.UTF-8", "ssh", "pve", "ulimit -Sn; echo $LANG"]
    assert lab.pve.run(*ssh).split() == ["1024", "de_DE.UTF-8"]


@on("container-systemd", "ssh-systemd")
def test_each_way_to_restart_makes_a_new_boot_and_only_a_power_cut_skips_the_units(lab):
    pve, ended = lab.pve, lab.file("/root/ended")
    unit = ["systemd-run", "--remain-after-exit", "-pExecStop=/bin/touch /root/ended", "true"]
    ask = "cat /proc/sys/kernel/random/boot_id; stat -c %u /etc"
    boots = {lab.sh(ask)}
    for steps, clean in [
        ([pve.reboot_from_inside], True),
        ([pve.shut_down_container, pve.start_container], True),
        ([pve.stop_container, pve.start_container], False),
    ]:
        ended.unlink(missing_ok=True)
        subprocess.run([*pve.in_container(), *unit], check=True, capture_output=True)
        for step in steps:
            step()
        assert ended.exists() == clean
        boots.add(lab.sh(ask))
    assert [boot.split()[1] for boot in boots] == ["0"] * 4


@under_systemd
def test_a_frozen_container_still_counts_as_running(lab):
    events = lab.pve.cgroup.path / f"lxc/{CONTAINER}/ns/cgroup.events"
    lab.pve.freeze_container()
    assert "frozen 1" in events.read_text()
    assert lab.pve.run(lab.folder / "sbin/pct", "status", str(CONTAINER)) == "status: running\n"
    lab.pve.thaw_container()
    assert "frozen 0" in events.read_text()


@under_systemd
def test_a_rig_whose_tests_are_killed_removes_its_own_cgroup_and_no_other(lab):
    (lab.folder / "other").mkdir()
    program = (
        "import os, pathlib, sys; from tests.rig.lab import Lab;"
        "lab = Lab('container-systemd', pathlib.Path(sys.argv[1])); lab.pve.freeze_container();"
        "print(lab.pve.cgroup.path.name, flush=True); os.kill(os.getpid(), 9)"
    )
    argv = [sys.executable, "-c", program, lab.folder / "other"]
    name = subprocess.run(argv, stdout=subprocess.PIPE, text=True).stdout.strip()
    wait_for(lambda: not lab.pve.cgroup.path.with_name(name).exists())
    assert lab.sh("systemctl is-system-running") == "running\n"


@under_systemd
def test_a_pair_can_be_joined_again_after_a_reboot(lab):
    pair = Pair(lab)
    knock = f"(: < /dev/tcp/{ADDRESSES['b']}/1) 2>&1 || true"
    lab.pve.reboot_container()
    assert "Network is unreachable" in pair.sh("a", knock)
    pair.reconnect()
    assert "Connection refused" in pair.sh("a", knock)
