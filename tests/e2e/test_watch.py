import json
import re
import signal

import yaml

from tests.rig.kinds import in_container, on_both_transports
from tests.rig.proxmox import PORT
from tests.rig.waiting import wait_for

SAYINGS = [f"say:{word} {number}" for number in range(20) for word in ("apple", "berry", "cherry")]


def test_once_prints_the_last_matches_the_verdict_and_the_gpus(lab):
    lab.set_gpus(gpus=[{"index": 0, "name": "NVIDIA A100"}])
    lab.launch(*SAYINGS, "exit:0", flags=["--wait"])

    text = lab.run("watch", "--once", "--grep", "apple", "--grep", "^b", "-n", "3").out

    assert text.startswith("berry 18\napple 19\nberry 19\ntl: succeeded")
    assert "A100" in text
    report = lab.run("watch", "--once", "--json").json
    assert (len(report["lines"]), report["state"], len(report["gpus"])) == (15, "succeeded", 1)
    assert lab.run("watch", "--once", "--json", "-n", "0").json["lines"] == []


def test_a_broken_driver_does_not_hide_the_verdict(lab):
    lab.set_gpus(exit=9, says="NVIDIA-SMI has failed")
    lab.launch()
    assert "warning: nvidia-smi failed" in lab.run("watch", "--once").out


def test_following_prints_each_line_once_and_ends_with_the_run(lab):
    count = "for n in range(50000): print('line', n)"
    lab.configure(command=f'python3 job.py hold exit:0; python3 -c "{count}"; printf unfinished')
    lab.launch()
    watch = lab.start("watch", "--grep", "line|unfinished")
    wait_for(lambda: "tl: running" in watch.err)
    lab.release_job()
    result = watch.finish()
    assert result.out.splitlines() == [f"line {n}" for n in range(50000)] + ["unfinished"]
    assert "tl: succeeded" in result.err


def test_until_searches_the_whole_log(lab):
    lab.launch("say:needle", *SAYINGS, flags=["--wait"])
    assert lab.run("watch", "--until", "needle", "--grep", "nothing").out == "needle\n"
    lab.run("watch", "--once", "--until", "needle")
    assert "no line matches absent" in lab.run("watch", "--once", "--until", "absent", code=1).err


def test_until_sees_a_line_with_no_end(lab):
    lab.configure(command="printf 'ready> '; sleep 600")
    lab.launch()
    assert lab.run("watch", "--until", "ready>").out == "ready> \n"


def test_until_fails_when_the_run_ends_without_a_match(lab):
    lab.launch("exit:0")
    lab.run("watch", "--until", "step=", code=1)


def test_a_bad_verdict_beats_a_match(lab):
    lab.launch("say:step=1 loss=2", "hold", "say:ready", "thread:drafter-1", "hold")
    lab.release_job()
    lab.wait_for_log("broke")
    result = lab.run("watch", "--until", "step=", "--grep", "Error", code=1)
    assert result.out.endswith("RuntimeError: drafter-1 broke\n")


def test_timeout(lab):
    lab.launch("hold")
    assert "--timeout 1s has passed" in lab.run("watch", "--timeout", "1s", code=4).err
    lab.run("watch", "--until", "never", "--timeout", "0.2", code=4)


def test_a_relaunch_ends_watch_with_the_old_runs_last_lines(lab):
    lab.launch("checkpoint", flags=["--wait"])
    watch = lab.start("watch", "--grep", "saving|second")
    wait_for(lambda: "running" in watch.err)
    lab.launch("say:second")
    result = watch.finish()
    assert result.out == "saving\nstill saving\n"
    assert "tl: stopped" in result.err


def test_forever_goes_on_past_verdicts_and_relaunches(lab):
    lab.launch("say:run one", "thread:drafter-0", code=1)
    watch = lab.start("watch", "--forever", "--json", "--grep", "^run")
    wait_for(lambda: "degraded" in watch.out)
    lab.launch("say:run two", "exit:1", code=1)
    lab.launch("say:run three", tag="other")
    wait_for(lambda: "run three" in watch.out)
    watch.signal(signal.SIGINT)

    events = list(map(json.loads, watch.finish(code=130).out.splitlines()))

    assert [e["text"] for e in events if e["event"] == "line"] == [
        "run one",
        "run two",
        "run three",
    ]
    last = {e["run"]: e["state"] for e in events if e["event"] == "state"}
    assert list(last.values()) == ["stopped", "failed", "running"]


@in_container
def test_log_follows_a_file_that_dflashctl_did_not_start(lab):
    log = lab.put("by_hand.log", "old line\n")
    assert "no file /workspace/none.log" in lab.run("watch", "--log", "none.log", code=2).err
    watch = lab.start("watch", "--log", "/workspace/by_hand.log")
    wait_for(lambda: "old line" in watch.out)
    log.write_text("new\n")
    wait_for(lambda: "new" in watch.out)
    with log.open("a") as file:
        file.write("Exception in thread t:\nTraceback (most recent call last):\nKeyError: 1\n")
    assert "thread t died: KeyError: 1" in watch.finish(code=1).err
    assert not lab.file(".dflashctl").exists()


@in_container
def test_the_agent_leaves_when_its_connection_drops_and_a_refused_watch_gives_up(lab):
    def agents():
        return lab.sh("grep -l 'sys.stdi[n]' /proc/[0-9]*/cmdline", check=False)

    lab.launch("hold")
    watch = lab.start("watch")
    wait_for(lambda: "running" in watch.err)
    assert agents()
    (lab.folder / "etc/authorized_keys").rename(lab.folder / "keys")
    lab.pve.cut_connections()
    assert "refused the login" in watch.finish(code=3).err
    wait_for(lambda: not agents())
    (lab.folder / "keys").rename(lab.folder / "etc/authorized_keys")
    assert lab.status()["state"] == "running"


FAST_LOG = """
import os, time
number = 0
while not os.path.exists("go"):
    for number in range(number + 1, number + 101):
        print("line", number, "é" * (number % 50))
    time.sleep(0.01)
"""


@on_both_transports
def test_ten_cuts_of_the_connection_lose_and_double_no_line(lab):
    lab.write("fast.py", FAST_LOG)
    lab.configure(command="python3 job.py hold exit:0 >/dev/null; python3 fast.py")
    lab.launch()
    watch = lab.start("watch")
    wait_for(lambda: "running" in watch.err)
    lab.release_job()
    for cuts in range(10):
        wait_for(lambda cuts=cuts: watch.err.count("connected again") == cuts)
        printed = watch.printed()
        wait_for(lambda printed=printed: watch.printed() > printed)
        lab.pve.cut_connections()
    lab.release_job()

    result = watch.finish()

    assert result.err.count("lost the connection") == 10
    assert result.out.splitlines() == lab.log().splitlines()
    assert "tl: succeeded" in result.err


@in_container
def test_watch_stays_with_its_run_through_an_outage_in_which_it_was_replaced(lab):
    lab.launch("checkpoint", "say:first", "hold")
    route = (lab.pve.ssh / "config").read_text()
    lab.write("route", route)
    lab.write(
        "own.yaml", yaml.safe_dump({"hosts": {"lab": lab.settings | {"ssh_config": "route"}}})
    )
    watch = lab.start("watch", "--config", "own.yaml", "--grep", "first|saving|second")
    wait_for(lambda: "first" in watch.out)
    lab.write("route", route.replace(str(PORT), str(PORT + 1)))
    lab.pve.cut_connections()
    lab.launch("say:second")
    lab.write("route", route)
    assert watch.finish().out == "first\nsaving\nstill saving\n"


def test_a_terminal_keeps_a_status_line_and_no_control_code_of_the_log(lab):
    lab.launch("say:[rank3] \x1b]0;title\x07\x1b[2J[bold]text", flags=["--wait"])
    terminal = lab.terminal("watch", "--grep", "^.rank", "-n", "1")
    wait_for(lambda: len(set(re.findall(r"step (\d+)/9999", terminal.text))) > 2)
    terminal.type("\x03")
    assert terminal.finish() == 130
    assert "3] [bold]text" in terminal.text
    assert "\x1b[2J" not in terminal.text
    assert "title" not in terminal.text


def test_wrong_usage(lab):
    assert "not a regular expression" in lab.run("watch", "--grep", "(", code=2).err
    assert "not a duration" in lab.run("watch", "--timeout", "soon", code=2).err
    assert "exclude each other" in lab.run("watch", "--once", "--forever", code=2).err
    assert "nothing was launched" in lab.run("watch", "--json", code=2).json["error"]


def test_a_pattern_that_never_ends_is_refused(lab):
    lab.launch("say:" + "a" * 100 + "!", "exit:0")
    assert "nested repeats" in lab.run("watch", "--grep", "(a+)+$", code=2).err


def test_timeout_also_ends_a_search_of_the_history(lab):
    lab.put("big.log", "needle\n" + "filler\n" * 200_000)
    assert (
        lab.run("watch", "--log", "big.log", "--grep", "needle", "--timeout", "0", code=4).out == ""
    )
