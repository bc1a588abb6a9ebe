"""A group of two containers, with plain jobs. test_group_training.py has torchrun."""

import json
import os
import re
import signal
import sys
import time
from contextlib import suppress

import pytest

from dflashctl.agent.common.requests import LAUNCH_STATUS
from dflashctl.agent.system.processes import all_processes
from tests.rig.kinds import in_container, on_both_transports, under_systemd
from tests.rig.pair import ADDRESSES, NUMBERS, Pair
from tests.rig.waiting import wait_for

NAMES = ["NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"]
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.77.0.3]:1"
# The client stays open, as in a notebook, and so does its agent on the first member.
LOSE_A_MEMBER = """
import dflashctl
from dflashctl.agent.common.requests import REACH_RENDEZVOUS
from dflashctl.host.connection import Host

def request(host, kind, *arguments, real=Host.request):
    if kind is REACH_RENDEZVOUS and host.config.name == "b":
        raise dflashctl.HostError("lost")
    return real(host, kind, *arguments)

Host.request = request
pair = dflashctl.connect()
try:
    pair.launch("tl")
except dflashctl.HostError as error:
    print(error)
sockets = pair.members[0].exec(["sh", "-c", "cat /proc/net/tcp*"])["stdout"]
print(sockets.count(b" 0A "), "listening")
"""


@pytest.fixture
def pair(lab):
    return Pair(lab)


def current(lab, member):
    return lab.run("deploy", "-H", member, "--dry-run", "--json").json["previous"]


@on_both_transports
def test_the_loop_on_a_group(lab, pair):
    names = [*NAMES, *(f"PET_{name}" for name in NAMES), "GLOO_SOCKET_IFNAME"]
    launched = lab.launch(*(f"env:{name}" for name in names), flags=["--wait", "--json"]).json
    assert [member["state"] for member in launched["members"]] == ["running"] * 2
    port = launched["member"]["port"]
    for rank, member in enumerate("ab"):
        values = ["2", str(rank), ADDRESSES["a"], str(port)] * 2 + ["eth0"]
        assert re.findall(r"(?m)^([A-Z_]+)=(.*)", pair.log(member)) == list(
            zip(names, values, strict=True)
        )

    lines = lab.run("watch", "--once", "--grep", "^NODE_RANK").out.splitlines()
    assert sorted(lines[:2]) == ["a | NODE_RANK=0", "b | NODE_RANK=1"]
    lab.run("watch", "--until", "NODE_RANK=1")
    assert "has passed" in lab.run("watch", "--timeout", "1", code=4).err
    for command in ("gpus", "runs", "releases", "diff", "stacks"):
        assert [m["host"] for m in lab.run(command, "--json").json["members"]] == ["a", "b"]
    assert len(lab.run("top", "-H", "pair", "--once", "--json").json["hosts"]) == 2
    assert lab.run("plot", "--json").json["curves"][0]["loss"]
    shown = lab.run("exec", "--", "sh", "-c", "printf 'one\\ntwo'; exit 5", code=5).out
    assert sorted(shown.splitlines()) == ["a | one", "a | two", "b | one", "b | two"]

    pair.file("a", "runs/tl/model").write_text("only here")
    assert lab.run("pull", "model", "--json").json["fetched"] == ["a/model"]
    assert (lab.project / "outputs/tl/a/model").read_text() == "only here"

    assert lab.run("stop", "--json").json["state"] == "stopped"
    assert pair.states() == ["stopped"] * 2


@in_container
def test_with_a_member_down_deploy_changes_nothing_and_status_reports_the_other(lab, pair):
    before = lab.launch(flags=["--json"]).json["release"]
    objects = sorted(pair.file("a", ".dflashctl/objects").iterdir())
    pair.pve.stop_container(NUMBERS["b"])
    lab.write("new.py", "x = 1")

    assert "b: container 202 on pve is stopped" in lab.run("deploy", code=3).err
    lab.run("launch", "--tag", "tl", code=3)

    assert current(lab, "a") == before
    assert sorted(pair.file("a", ".dflashctl/objects").iterdir()) == objects
    a, b = lab.run("status", "--json", code=3).json["members"]
    assert (a["state"], a["run"][:2], b["error"]) == (
        "running",
        "1-",
        "container 202 on pve is stopped",
    )
    assert "on a: running" in lab.run("status", code=3).out
    lab.run("watch", code=3)
    assert "the other members were stopped" in lab.run("stop", code=3).err
    assert lab.status("-H", "a")["state"] == "stopped"


@in_container
def test_a_member_that_cannot_stage_keeps_the_others_from_switching(lab, pair):
    before = lab.run("deploy", "--json").json["release"]
    lab.write("new.py", "x = 1")
    pair.configure(a={"transfer": "stream"})
    (pair.pve.lxc / "full").write_text("3")
    assert "b: the bundle arrived with 3" in lab.run("deploy", code=3).err
    assert [current(lab, member) for member in "ab"] == [before] * 2

    (pair.pve.lxc / "full").unlink()
    after = lab.run("deploy", "--json").json["release"]
    assert [current(lab, member) for member in "ab"] == [after] * 2
    lab.run("rollback")
    assert [current(lab, member) for member in "ab"] == [before] * 2


@in_container
def test_a_refused_launch_stops_nothing_on_any_member(lab, pair):
    lab.launch()
    lab.write("new.py", "x = 1")
    lab.run("deploy", "-H", "b")
    assert "releases differ" in lab.run("launch", code=1).err
    lab.run("deploy")

    pair.configure(b={"links": {"data": "/nowhere"}})
    assert "b: the link data" in lab.run("launch", code=2).err
    pair.configure()
    pair.pve.run("ip", "link", "set", f"veth{pair.pve.init_pid(NUMBERS['b'])}", "nomaster")
    assert f"b cannot reach a at {ADDRESSES['a']}:" in lab.run("launch", code=3).err

    assert [(m["state"], m["run"][:2]) for m in lab.status()["members"]] == [("running", "1-")] * 2


@in_container
def test_the_address_that_all_reach_is_found_or_set(lab, pair):
    # A first interface that leads nowhere, and a second address on the right one.
    pair.sh("a", "ip link add dock0 type veth peer dock1; ip address add 10.99.0.1/24 dev dock0")
    pair.sh("a", "ip link set dock0 up; ip link set dock1 up; ip route add default dev dock0")
    pair.sh("a", "ip address add 10.77.0.9/24 dev eth0")
    assert lab.launch(flags=["--json"]).json["member"]["address"] == ADDRESSES["a"]
    pair.configure(a={"address": "10.77.0.9"})
    assert lab.launch(flags=["--json"]).json["member"]["address"] == "10.77.0.9"


@in_container
def test_if_one_member_fails_to_start_the_others_are_stopped(lab, pair):
    pair.configure(b={"command": "python3 job.py import:no_such_module"})
    result = lab.launch(flags=["--json"], code=1)
    assert result.json["blamed"]["host"] == "b"
    assert "No module named 'no_such_module'" in result.err
    assert pair.states() == ["stopped", "failed"]


@in_container
def test_the_cause_is_blamed_and_not_what_followed_though_that_showed_first(lab, pair):
    pair.configure(
        a={"command": f"python3 job.py hold 'say:{LOST_PEER}' exit:1"},
        b={"command": "python3 job.py hold 'raise:bad batch'"},
    )
    lab.launch()
    watch = lab.start("watch", "--json")
    wait_for(lambda: "running" in watch.out)
    pair.file("a", "runs/tl/go").touch()
    wait_for(lambda: pair.states() == ["failed", "running"])
    pair.file("b", "runs/tl/go").touch()

    *events, end = map(json.loads, watch.finish(code=1).out.splitlines())

    assert {"event": "line", "host": "b", "text": "RuntimeError: bad batch"} in events
    assert end["blamed"]["host"] == "b"
    found = lab.run("diagnose", "--json", code=1).json["findings"]
    assert [(f["host"], f["id"]) for f in found] == [("b", "exception"), ("a", "peer-lost")]
    assert "the first to fail: b" in lab.run("status", code=1).out


@in_container
def test_a_members_own_job_is_no_part_of_the_group(lab, pair):
    lab.launch()
    lab.launch(tag="solo", flags=["-H", "b", "--session", "side"])
    assert [member["tag"] for member in lab.status()["members"]] == ["tl", "tl"]
    lab.run("stop")
    assert lab.status("-H", "b", "--tag", "solo")["state"] == "running"


@in_container
def test_a_group_can_be_queued_and_repeated(lab, pair):
    lab.launch(tag="first")
    assert lab.launch("env:NODE_RANK", flags=["--after", "--json"]).json["state"] == "queued"
    lab.run("stop", "--tag", "first")
    wait_for(lambda: "NODE_RANK=1" in pair.log("b") and "NODE_RANK=0" in pair.log("a"))
    lab.run("launch", "--from", "tl", "--tag", "again")
    assert "NODE_RANK=1" in pair.log("b", "again")


@in_container
def test_a_member_restarts_only_once_the_first_has_let_go_of_the_port(lab, pair):
    listen = "import os, socket; s = socket.create_server(('', int(os.environ['MASTER_PORT'])))"
    pair.configure(
        a={"command": f"python3 -c \"{listen}; exec(open('job.py').read())\" hold exit:0"},
        b={"command": f"python3 job.py hold 'say:{LOST_PEER}' exit:1"},
        restarts=1,
    )
    lab.launch()
    wait_for(lambda: "ESTAB" in pair.sh("b", "ss -tn"))
    pair.file("b", "runs/tl/go").touch()

    wait_for(lambda: "once the rendezvous port on the first member" in lab.run("status").out)
    assert "restart 1 of 1" not in pair.log("b")
    pair.file("a", "runs/tl/go").touch()
    wait_for(lambda: "restart 1 of 1" in pair.log("b"))


@in_container
def test_queueing_behind_a_troubled_run_of_the_same_tag_leaves_it_alone(lab, pair):
    lab.launch("train", "thread:loader")
    pair.file("a", "runs/tl/go").touch()
    lab.wait_for_state("degraded")
    assert lab.launch(flags=["--after", "--json"]).json["state"] == "queued"
    assert pair.states() == ["degraded", "running"]


@in_container
def test_a_group_queues_only_behind_its_own_runs(lab, pair):
    lab.launch(tag="solo", flags=["-H", "b"])
    assert "b: the session train has work that" in lab.launch(flags=["--after"], code=1).err
    assert lab.run("runs", "-H", "a", "--json").json["runs"] == []


@in_container
def test_while_one_member_is_ahead_in_the_queue_the_first_says_which_run_is_meant(lab, pair):
    lab.launch("train", "exit:0", tag="one")
    lab.launch(tag="two", flags=["--after"])
    pair.file("b", "runs/one/go").touch()
    wait_for(lambda: "step=" in pair.log("b", "two"))

    assert pair.states() == ["running", "succeeded"]
    assert "nothing was stopped on any member" in lab.run("stop", code=2).err
    assert lab.status("-H", "b")["state"] == "running"
    watch = lab.start("watch")
    wait_for(lambda: "a | step=" in watch.out)
    pair.file("a", "runs/one/go").touch()
    assert "one: succeeded" in watch.finish().err


@in_container
def test_from_gives_each_member_its_own_command_and_place(lab, pair):
    pair.configure(b={"command": "python3 job.py say:second", "session": "grouped"})
    lab.launch()
    lab.launch(tag="solo", flags=["-H", "b", "--session", "train"])
    pair.configure()
    again = lab.run("launch", "--from", "tl", "--tag", "again", "--json").json
    assert [member["session"] for member in again["members"]] == ["train", "grouped"]
    assert ["second" in pair.log(member, "again") for member in "ab"] == [False, True]
    assert lab.status("-H", "b", "--tag", "solo")["state"] == "running"


@in_container
def test_a_member_that_never_prints_is_not_stalled_but_the_first_can_be(lab, pair):
    pair.configure(
        a={"command": "python3 job.py train sleep:600"},
        b={"command": "python3 job.py say:step=0 sleep:600"},
        stall_after=2,
    )
    lab.launch()
    wait_for(lambda: "step=80/" in pair.log("a"))
    pair.file("a", "runs/tl/go").touch()
    lab.run("watch", code=1)
    assert pair.states() == ["stalled", "running"]


@in_container
def test_watch_blames_a_member_that_went_down_under_it(lab, pair):
    pair.configure(a={"command": f"python3 job.py hold 'say:{LOST_PEER}' exit:1"})
    lab.launch()
    watch = lab.start("watch", "--json")
    wait_for(lambda: "running" in watch.out)
    pair.pve.stop_container(NUMBERS["b"])
    pair.file("a", "runs/tl/go").touch()
    end = json.loads(watch.finish(code=3).out.splitlines()[-1])
    assert (end["blamed"]["host"], end["findings"][0]["id"]) == ("b", "unreachable")


@in_container
def test_check_and_deploy_check_the_files_and_the_command_of_each_member(lab, pair):
    lab.write("only_b.py", "def (")
    pair.configure(a={"files": ["job.py"]}, b={"files": ["job.py", "only_b.py"]})
    assert [f["file"] for f in lab.run("check", "--json", code=1).json["faults"]] == ["only_b.py"]

    lab.write("only_b.py", "undefined")
    checked = lab.run("check", "--json").json
    assert [(one["host"], one["files"]) for one in checked["members"]] == [("a", 1), ("b", 2)]
    assert (checked["files"], [one["file"] for one in checked["warnings"]]) == (2, ["only_b.py"])

    lab.write("b.yaml", "a: [1")
    pair.configure(b={"command": "python3 job.py b.yaml"})
    assert [f["file"] for f in lab.run("deploy", "--json", code=1).json["faults"]] == ["b.yaml"]


@in_container
def test_the_rendezvous_port_closes_when_a_member_fails_during_a_launch(lab, pair):
    lab.run("deploy")
    lab.write("launch.py", LOSE_A_MEMBER)
    lab.cli = [sys.executable, "launch.py"]
    assert lab.run().out == "b: lost\n0 listening\n"


def press_ctrl_c(command):
    """Signal its process group, except the rig's nsenter, which has to pass on the exit code."""
    leader = command.process.pid
    for process in all_processes():
        with suppress(ProcessLookupError):
            if process.pid != leader and os.getpgid(process.pid) == leader:
                process.signal(signal.SIGINT)


@on_both_transports
def test_ctrl_c_leaves_all_members_on_one_run_and_says_which(lab, pair):
    def runs():
        return [
            [(run["tag"], run["state"]) for run in member["runs"]]
            for member in lab.run("runs", "--json").json["members"]
        ]

    # b's interpreter is checked twice in a launch, and waits while the file for that turn exists.
    gate = "echo >> /turns; while [ -e /gate$(wc -l < /turns) ]; do sleep 0.05; done"
    pair.sh("b", f"printf '#!/bin/sh\\n%s\\n' '{gate}' > /gated; chmod +x /gated")
    lab.launch(tag="old")
    pair.configure(b={"python": "/gated"})

    pair.sh("b", ": > /turns; touch /gate1")
    launch = lab.start("launch", "--tag", "new")
    wait_for(lambda: pair.sh("b", "cat /turns"))
    press_ctrl_c(launch)
    assert "all are on their old run" in launch.finish(130).err
    pair.sh("b", "rm /gate1")
    assert runs() == [[("old", "running")]] * 2

    pair.sh("b", ": > /turns; touch /gate2")
    launch = lab.start("launch", "--tag", "new")
    wait_for(lambda: pair.log("a", "new") and pair.sh("b", "cat /turns") == "\n\n")
    for _ in range(3):
        press_ctrl_c(launch)
        time.sleep(0.3)
    pair.sh("b", "rm /gate2")
    assert "all members are on the new run of new" in launch.finish(130).err
    assert runs() == [[("new", "running"), ("old", "stopped")]] * 2


@in_container
def test_a_member_that_goes_down_ends_one_that_waits_and_a_lost_supervisor_does_not(lab, pair):
    pair.configure(command="python3 job.py steps:3 sleep:600")
    lab.launch(tag="well", flags=["--wait"])
    pair.sh("b", "kill -KILL $(tmux list-panes -t =train: -F '#{pane_pid}')")
    pair.configure(command="python3 job.py sleep:600", restarts=1)
    lab.launch(flags=["--session", "side"])
    wait_for(lambda: pair.sh("b", "ss -Htn state established"))
    pair.pve.stop_container(NUMBERS["b"])

    status = wait_for(lambda: (s := lab.status("-H", "a"))["state"] == "failed" and s)
    assert (status["findings"][0]["id"], status["restarts"]) == ("member-gone", 0)
    assert status["findings"][0]["message"].startswith("the member b has")
    assert lab.status("-H", "a", "--tag", "well")["state"] == "running"


@in_container
def test_a_queued_member_that_cannot_start_ends_the_other(lab, pair):
    lab.launch(tag="first")
    pair.sh("b", "mkdir /data")
    pair.configure(b={"links": {"data": "/data"}}, restarts=3)
    lab.launch("sleep:1", f"say:{LOST_PEER}", "exit:1", flags=["--after"])
    pair.sh("b", "rmdir /data")
    lab.run("stop", "--tag", "first")

    wait_for(lambda: pair.states("--tag", "tl") == ["failed"] * 2)
    found = [(one["host"], one["id"]) for one in lab.status("--tag", "tl")["findings"]]
    assert found[:3] == [("b", "not-started"), ("a", "peer-lost"), ("a", "member-gone")]


@under_systemd
def test_a_backup_that_freezes_a_member_ends_the_wait_for_the_first_step_and_not_the_run(lab, pair):
    pair.configure(connect_timeout=2)
    launch = lab.start("launch", "-v", "--deploy", "--tag", "tl", "--wait", "--", "hold")
    wait_for(lambda: f"b: {LAUNCH_STATUS.name} took" in launch.err)
    pair.pve.freeze_container(NUMBERS["b"])
    wait_for(lambda: launch.process.poll() is not None)
    pair.pve.thaw_container(NUMBERS["b"])

    assert pair.states() == ["running"] * 2
    assert "b: container 202 on pve is frozen" in launch.finish(3).err
