"""`resume`, from the laptop, and `env_file`."""

import json
from contextlib import suppress
from pathlib import Path

from tests.rig.kinds import in_container, on_both_transports
from tests.rig.notices import kinds
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for

TOKEN = "tok-3f9a1c77"


def queue(lab, tag, *arguments, flags=()):
    return lab.launch(*arguments, tag=tag, flags=["--after", *flags])


def resume(lab, *tags, code=0):
    result = lab.run("resume", "--json", *tags, code=code).json
    return [(status["tag"], status["state"]) for status in result["resumed"]]


def as_if_launched_by_0_2_0(lab):
    lab.sh("rm -r /workspace/.dflashctl/{unfinished,boots.json}")
    private = lab.file(".dflashctl")
    for path in (*private.glob("records/*/run.json"), *private.glob("queue/*.json")):
        record = json.loads(path.read_text())
        del record["resumes"]
        path.write_text(json.dumps(record))


def stored(lab, text):
    found = []
    for path in filter(Path.is_file, lab.file(".dflashctl").rglob("*")):
        with suppress(FileNotFoundError):  # a draft that was renamed meanwhile
            found += [path] if text.encode() in path.read_bytes() else []
    return found


@on_both_transports
def test_the_run_and_its_queue_come_back_in_order_as_they_were_launched(lab):
    lab.configure(env={"LR": "first"})
    lab.put("runs/a/old", "")
    lab.launch("write:model", "env:LR", "hold", "exit:0", tag="a", flags=["--fresh"])
    lab.configure(env={"LR": "second"})
    queue(lab, "b", "env:LR", "exit:0")
    queue(lab, "cancelled")
    queue(lab, "c", "hold")
    lab.run("stop", "--queued", "--tag", "cancelled")
    before = lab.status("--tag", "a")
    lab.write("job.py", "raise SystemExit('a later release')")
    lab.configure(env={"LR": "third"})
    lab.run("deploy")
    lab.pve.reboot_container()

    assert resume(lab) == [("a", "running"), ("b", "queued"), ("c", "queued")]

    assert "nothing to resume" in lab.run("resume").out
    after = lab.status("--tag", "a")
    assert (after["release"], kinds(after)) == (before["release"], ["resumed"])
    assert "LR=first" in lab.log("a")
    assert len(list(lab.file("saved").iterdir())) == 1  # --fresh is not repeated
    assert lab.log("b") == ""
    lab.release_job("a")
    lab.wait_for_state("running", "c")
    assert "LR=second" in lab.log("b")
    assert lab.log("cancelled") == ""
    assert len(list(lab.file(".dflashctl/unfinished").iterdir())) == 1


@in_container
def test_what_was_stopped_replaced_or_lost_long_ago_is_left(lab):
    for tag in ("old-1", "stopping", "given-up", "replaced"):
        lab.launch("checkpoint:held", tag=tag, flags=["--session", tag])
    stopping = lab.start("stop", "--tag", "stopping")
    lab.wait_for_log("saving", "stopping")
    lab.pve.reboot_container()
    stopping.finish(None)
    assert "only by name: given-up" in lab.run("stop", "--tag", "given-up").err
    lab.launch("exit:0", tag="replaced")
    lab.launch(tag="new")
    lab.pve.reboot_container()

    result = lab.run("resume", "--json").json

    assert ([s["tag"] for s in result["resumed"]], result["older"]) == (["new"], ["old-1"])
    assert "dflashctl resume old-1" in lab.run("resume").out
    assert resume(lab, "old-*", "given-up", "replaced") == [
        ("old-1", "running"),
        ("given-up", "running"),
    ]
    assert "has no run here" in lab.run("resume", "typo", code=2).err


@in_container
def test_it_replaces_no_run_that_was_launched_since(lab):
    lab.launch("hold", "exit:0", tag="a")
    queue(lab, "b")
    lab.pve.reboot_container()
    lab.launch("hold", "exit:0", tag="urgent")

    assert resume(lab) == [("a", "queued"), ("b", "queued")]

    lab.pve.reboot_container()
    assert resume(lab) == [("urgent", "running"), ("a", "queued"), ("b", "queued")]
    lab.release_job("urgent")
    lab.wait_for_state("running", "a")
    assert lab.status("--tag", "b")["state"] == "queued"


@in_container
def test_secrets_are_fresh_and_never_stored_and_a_refusal_holds_up_only_its_queue(lab):
    lab.configure(env={"TOKEN": "${TOKEN:-}"})
    lab.env["TOKEN"] = TOKEN
    lab.launch("env:TOKEN", tag="a")
    del lab.env["TOKEN"]
    queue(lab, "b")
    lab.launch(tag="beside", flags=["--session", "other"])
    assert stored(lab, TOKEN) == []
    lab.pve.reboot_container()

    refused = lab.run("resume", code=1).out

    assert "a: not resumed: it took TOKEN from the laptop" in refused
    assert "b: not resumed: it comes after a" in refused
    assert "beside: running" in refused
    lab.env["TOKEN"] = "renewed-token"
    assert resume(lab) == [("a", "running"), ("b", "queued")]
    assert "TOKEN=renewed-token" in lab.log("a")
    assert stored(lab, "renewed-token") == []


@in_container
def test_a_run_of_an_earlier_version_needs_no_ticket(lab):
    lab.launch("say:mine", tag="a")
    queue(lab, "b")
    lab.pve.reboot_container()
    as_if_launched_by_0_2_0(lab)
    assert resume(lab) == [("a", "running"), ("b", "queued")]
    assert "mine" in lab.log("a")


@in_container
def test_a_group_is_resumed_whole_though_one_member_stayed_up(lab):
    pair = Pair(lab)
    lab.launch("say:mine", "hold", "exit:0")
    queue(lab, "next")
    lab.pve.reboot_container()
    pair.reconnect()
    assert "dflashctl resume -H pair" in lab.run("resume", "-H", "a", code=1).out

    assert resume(lab) == [("tl", "running"), ("next", "queued")]

    assert pair.states("--tag", "tl") == ["running", "running"]
    assert pair.states("--tag", "next") == ["queued", "queued"]
    assert "mine" in pair.log("b")
    assert resume(lab) == []


def test_env_file_is_read_at_each_start_and_its_values_are_secrets(lab):
    file = lab.put(f"{lab.scratch}/secrets.env", f"TOKEN={TOKEN}\nLR=from-the-file\n", 0o600)
    lab.configure(env_file="~/secrets.env", env={"LR": "from-env"}, restarts=1)
    lab.launch("env:TOKEN", "env:LR", "steps:3", "first:hold", "hold", "leak:TOKEN")
    assert f"TOKEN={TOKEN}\nLR=from-env\n" in lab.log()
    assert lab.run("exec", "--", "printenv", "TOKEN").out == f"{TOKEN}\n"
    assert "TOKEN=***" in lab.run("watch", "--once").out

    file.write_text("TOKEN=renewed-token\n")
    lab.sh(f"kill -KILL {lab.pids()[0]}")
    lab.wait_for_log("TOKEN=renewed-token")
    lab.release_job()

    assert "'***'" in json.dumps(lab.wait_for_state("failed"))
    assert stored(lab, TOKEN) == stored(lab, "renewed-token") == []


def test_a_missing_env_file_stops_nothing(lab):
    lab.launch()
    lab.configure(env_file="~/secrets.env")
    assert "cannot read `env_file`" in lab.launch(code=3).err
    wait_for(lambda: lab.status()["state"] == "running")
