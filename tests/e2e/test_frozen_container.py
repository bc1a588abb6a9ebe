"""A container that is frozen for a backup, shut down or rebooted, before or during a command."""

import json

import pytest

from tests.rig.kinds import on, under_systemd, under_systemd_on_both_transports
from tests.rig.waiting import wait_for

FROZEN = "container 200 on pve is frozen"


def ended(command, code):
    wait_for(lambda: command.process.poll() is not None)
    return command.finish(code)


def agents(lab):
    """The processes that `pct exec` has left waiting, each with an agent in it or about to be."""
    return lab.pve.run("ps", "-ewwo", "args").count("lxc-attach -P")


def last_error(top):
    return json.loads(top.out.splitlines()[-1])["error"]


@under_systemd_on_both_transports
def test_a_freeze_is_named_and_what_was_refused_does_not_happen_at_the_thaw(lab):
    lab.launch()
    lab.configure(connect_timeout=4)
    (lab.pve.lxc / "200/pve.conf").write_text("lock: backup\n")
    lab.pve.freeze_container()

    commands = [lab.start("stop"), lab.start("setup", "--dry-run")]

    for command in commands:
        said = ended(command, 3).err
        assert f"error: {FROZEN} for a Proxmox backup\n" in said
        assert "ssh pve lxc-unfreeze -n 200" in said
    assert agents(lab)
    lab.pve.thaw_container()
    wait_for(lambda: not agents(lab))
    assert lab.status()["state"] == "running"


@on("container-systemd-fabric")
def test_a_short_freeze_is_ridden_out_and_timeout_holds(lab):
    lab.launch("steps:3", "hold", "say:after", "exit:0")
    lab.pve.pct_calls()
    quiet = lab.start("exec", "--", "sh", "-c", "echo ready; until test -e end; do sleep 0.1; done")
    watch = lab.start("watch")
    wait_for(lambda: "step=3" in watch.out and quiet.out)
    impatient = lab.start("watch", "--timeout", "3")
    wait_for(lambda: "running" in impatient.err)

    lab.pve.freeze_container()

    ended(impatient, 4)
    wait_for(lambda: all(f"{FROZEN}; waiting up to 30 s" in one.err for one in (watch, quiet)))
    lab.pve.thaw_container()
    lab.put("runs/tl/end", "")
    lab.release_job()
    assert ended(quiet, 0).out == "ready\n"
    assert ended(watch, 0).out.splitlines() == lab.log().splitlines()
    assert [call[0] for call in lab.pve.pct_calls()].count("exec") == 3


@under_systemd
def test_a_long_freeze_ends_a_command_while_watch_and_top_wait_it_out(lab):
    lab.launch("steps:3", "hold", "say:after", "exit:0")
    lab.configure(connect_timeout=2)
    quiet = lab.start("exec", "--", "sh", "-c", "echo ready; sleep 600")
    watch, top = lab.start("watch"), lab.start("top", "--json")
    wait_for(lambda: "step=3" in watch.out and quiet.out and top.out)
    lab.pve.pct_calls()

    lab.pve.freeze_container()

    assert f"error: {FROZEN}\n" in ended(quiet, 3).err
    wait_for(lambda: f"{FROZEN}; connecting again" in watch.err and top.out.count(FROZEN) > 2)
    assert "exec" not in [call[0] for call in lab.pve.pct_calls()]  # each would stay in there
    lab.pve.thaw_container()
    wait_for(lambda: last_error(top) is None)
    lab.release_job()
    assert ended(watch, 0).out.splitlines() == lab.log().splitlines()


@pytest.mark.parametrize(
    ("lab", "end", "cause"),
    [
        ("container-systemd", "shut_down_container", "SIGTERM, as when the container shuts down"),
        ("container-systemd-fabric", "stop_container", "SIGKILL, as when the container is stopped"),
    ],
    ids=["shutdown", "power-cut"],
    indirect=["lab"],
)
def test_the_containers_end_is_named_and_watch_gets_the_verdict(lab, end, cause):
    launch = lab.start("launch", "--deploy", "--tag", "tl", "--wait", "--", "hold")
    lab.wait_for_log("pid")
    watch, top = lab.start("watch"), lab.start("top", "--json")
    wait_for(lambda: "pid" in watch.out and top.out)

    getattr(lab.pve, end)()

    assert f"was ended by {cause}" in ended(launch, 3).err
    wait_for(lambda: "container 200 on pve is stopped" in top.out)
    lab.pve.start_container()
    said = ended(watch, 1).err
    assert cause in said
    assert "tl: lost" in said
    assert cause in top.out
    wait_for(lambda: last_error(top) is None)
