"""The host's Python starts before the command line has loaded, and only where that is harmless."""

from tests.rig.kinds import in_container
from tests.rig.proxmox import STOPPED_CONTAINER
from tests.rig.waiting import wait_for


@in_container
def test_it_changes_nothing_never_logs_in_and_follows_the_settings(lab):
    before = lab.run("deploy", "--json").json["release"]
    lab.write("broken.py", "def f(:")
    lab.pve.pct_calls()

    lab.run("deploy", code=1)
    assert [call[0] for call in wait_for(lab.pve.pct_calls)] == ["exec"]
    wait_for(lambda: "python3" not in lab.sh("cat /proc/[0-9]*/comm", check=False))
    assert [one["release"] for one in lab.run("releases", "--json").json["releases"]] == [before]

    lab.pve.cut_connections()
    wait_for(lambda: not list(lab.folder.glob("tmp/dflashctl-0/*")))
    lab.run("deploy", code=1)
    assert lab.pve.logins() == 1

    lab.run("gpus")
    lab.pve.pct_calls()
    lab.configure(container=STOPPED_CONTAINER)
    assert "201 on pve is stopped" in lab.run("gpus", code=3).err
    assert [call[1] for call in lab.pve.pct_calls()] == ["201"]


def test_damaged_bytecode_is_made_anew(lab):
    lab.launch()
    lab.status()
    [cached] = wait_for(lambda: list(lab.file(".dflashctl/bytecode").glob("*f0")))
    cached.write_bytes(cached.read_bytes()[:1000])
    assert lab.status()["state"] == "running"
    wait_for(lambda: cached.stat().st_size > 1000)
