"""`wait`."""

import re

from tests.e2e.test_boot_unit import install
from tests.rig.kinds import in_container, on, under_systemd
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for


def states(result):
    return [(run["tag"], run["state"]) for run in result.json["runs"]]


@on("container-fabric")
def test_each_result_is_said_as_it_comes_through_the_queue_and_a_dropped_connection(lab):
    lab.launch("hold", "exit:0", tag="s-1")
    lab.launch("hold", "raise:no data", tag="s-2", flags=["--after"])
    lab.launch(tag="s-3", flags=["--after"])
    lab.launch("exit:0", tag="other", flags=["--after"])
    waiting = lab.start("wait", "s-*")

    timed_out = lab.run("wait", "--timeout", "0.2s", "--json", code=4)
    assert [state for _, state in states(timed_out)] == ["running", *3 * ["queued"]]
    assert (timed_out.json["succeeded"], timed_out.json["reason"]) == (False, "timeout")

    lab.run("stop", "--queued", "--tag", "s-3")
    wait_for(lambda: "s-3: stopped" in waiting.out)
    lab.release_job("s-1")
    wait_for(lambda: "s-1: succeeded" in waiting.out)
    lab.pve.cut_connections()
    lab.release_job("s-2")
    result = waiting.finish(code=1)

    assert "connected again" in result.err
    assert re.findall(r"(?m)^(\S+): (\w+)", result.out) == [
        ("s-3", "stopped"),
        ("s-1", "succeeded"),
        ("s-2", "failed"),
    ]
    assert result.out.endswith("RuntimeError: no data\n1 succeeded, 1 failed, 1 stopped\n")
    both = lab.run("wait", "other", "s-1", "--json")
    assert states(both) == [("s-1", "succeeded"), ("other", "succeeded")]
    assert "'s-*'" in lab.run("wait", "other", "s", code=2).err


def test_a_restart_is_no_end_and_a_terminal_counts_the_runs(lab):
    lab.configure(restarts=1)
    lab.launch("steps:2", "hold", "first:signal:SIGKILL", "exit:0")
    terminal = lab.terminal("wait")
    terminal.expect("running")
    lab.release_job()
    terminal.expect("restart 1")
    lab.release_job()
    assert terminal.finish() == 0
    assert "succeeded" in terminal.text


@under_systemd
def test_a_run_is_followed_through_a_reboot_into_the_run_that_resumes_it(lab):
    install(lab)
    lab.launch("hold", "exit:0", tag="a")
    lab.launch("exit:0", tag="cancelled", flags=["--after"])
    lab.launch("exit:0", tag="b", flags=["--after"])
    waiting = lab.start("wait", "--json", "*")
    lab.run("stop", "--queued", "--tag", "cancelled")
    wait_for(lambda: "cancelled: stopped" in waiting.err)
    lab.pve.reboot_container()
    lab.release_job("a")
    result = waiting.finish(code=1)
    assert states(result) == [("a", "succeeded"), ("cancelled", "stopped"), ("b", "succeeded")]
    assert result.json["runs"][0]["run"].startswith("4-")


@in_container
def test_a_group_waits_for_each_member_and_a_lost_run_is_a_failure(lab):
    Pair(lab)
    lab.launch("hold", "exit:0")
    assert lab.run("wait", "--timeout", "0.1s", code=4).out == "2 running\n"
    terminal = lab.terminal("wait")
    terminal.expect("running")
    terminal.type("\x03")
    terminal.expect("the runs go on")
    assert terminal.finish() == 130
    lab.launch("exit:0")
    *ends, summary = lab.run("wait", "tl").out.splitlines()
    assert sorted(line[:17] for line in ends) == ["a | tl: succeeded", "b | tl: succeeded"]
    assert summary == "2 succeeded"

    lab.launch("hold", flags=["-H", "a"])
    lab.pve.reboot_container()
    assert states(lab.run("wait", "-H", "a", "--json", code=1)) == [("tl", "lost")]
