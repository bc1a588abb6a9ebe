"""`launch --need-gpus` and `sweep`. On a local host, other tests' runs would claim the GPUs."""

import os

import yaml

from tests.rig.kinds import in_container, on
from tests.rig.waiting import wait_for

HOLDING = ("env:CUDA_VISIBLE_DEVICES", "hold", "exit:0")


def cards(*used):
    return [{"index": n, "uuid": f"GPU-{n}", "memory.used": mib} for n, mib in enumerate(used)]


def need(lab, tag, count, *flags):
    flags = ["--tag", tag, "--need-gpus", str(count), "--json", *flags]
    return lab.run("launch", *flags, "--", *HOLDING).json


def listed(lab):
    """The state and GPUs of each tag's newest launch."""
    runs = lab.run("runs", "--json").json["runs"]
    return {run["tag"]: (run["state"], run["gpu_ids"]) for run in reversed(runs)}


def given(lab, tag):
    """Wait for the job to start, and return the GPUs that it sees."""
    lab.wait_for_log("CUDA_VISIBLE_DEVICES=", tag)
    return lab.log(tag).split("CUDA_VISIBLE_DEVICES=")[1].split()[0]


def waits_for(lab, tag, text):
    wait_for(lambda: text in str(lab.status("--tag", tag)["findings"]))


def workers(lab):
    return [name for name in lab.sh("tmux ls -F '#S'", check=False).split() if "-queued-" in name]


@in_container
def test_free_gpus_are_given_in_order_and_never_twice(lab):
    lab.set_gpus(gpus=cards(0, 20_000, 0))
    lab.launch("hold", "exit:0", tag="all")
    refused = lab.run("launch", "--tag", "x", "--need-gpus", "4", code=2)
    assert "the host has 3 working GPUs" in refused.err
    [why] = need(lab, "a", 1)["findings"]
    assert why["message"].endswith("taken by the run of all, which named no GPUs")
    need(lab, "large", 3)
    need(lab, "small", 1)

    lab.release_job("all")
    assert given(lab, "a") == "0"
    waits_for(lab, "large", "(1 free); the others are taken by the run of a, a process that")
    lab.release_job("a")
    waits_for(lab, "large", "(2 free)")
    assert listed(lab)["small"] == ("queued", None)

    lab.set_gpus(gpus=cards(0, 0, 0))
    assert given(lab, "large") == "0,1,2"
    chosen = lab.launch("exit:0", tag="chosen", flags=["--gpus", "1"])
    assert "warning: GPU 1 is also given to the run of large" in chosen.err
    patient = lab.launch(*HOLDING, tag="patient", flags=["--gpus", "2", "--after"])
    assert "GPU 2, which the run of large has" in patient.out
    lab.release_job("large")
    assert (given(lab, "small"), given(lab, "patient")) == ("0", "2")

    lab.set_gpus(gpus=cards(9000, 0, 9000))
    assert need(lab, "small", 2)["gpu_ids"] == [0, 1]  # it takes over its own tag's GPU
    queued, again = need(lab, "late", 1), need(lab, "late", 1)
    assert (lab.status("--run", queued["run"])["state"], again["state"]) == ("stopped", "queued")


@on("container-here")  # where `pct` passes TMUX_TMPDIR on
def test_racing_workspaces_that_share_no_tmux_server_share_the_gpus(lab):
    lab.set_gpus(gpus=cards(0, 0))
    other = {**lab.settings, "workspace": "/root/other"}
    lab.write(
        "hosts.yaml", yaml.safe_dump({"default": "a", "hosts": {"a": lab.settings, "b": other}})
    )
    lab.sh("mkdir /root/tmux")
    envs = {"a": lab.env, "b": {**lab.env, "TMUX_TMPDIR": "/root/tmux"}}
    racing = []
    for host in envs:
        lab.run("deploy", "-H", host)
    for host, tag in ("aw", "bx", "ay", "bz"):
        lab.env = envs[host]
        flags = ["-H", host, "--tag", tag, "--need-gpus", "1", "--json"]
        racing.append(lab.start("launch", *flags, "--", *HOLDING))
    results = [one.finish().json for one in racing]
    assert lab.sh("ls /root/tmux").split() == ["tmux-0"]
    assert sorted(str(one["gpu_ids"]) for one in results) == ["None", "None", "[0]", "[1]"]


@on("ssh-openssh")
def test_two_unix_users_share_the_gpus_and_one_queue(lab):
    lab.set_gpus(gpus=cards(0, 0))
    (lab.folder / "tmux-1000").mkdir(0o700)
    for name in ("alice", "tmux-1000"):
        os.chown(lab.folder / name, 1000, 1000)
    hosts = {"root": lab.settings, "alice": {**lab.settings, "ssh": "alice@pve"}}
    lab.write("hosts.yaml", yaml.safe_dump({"default": "root", "hosts": hosts}))
    roots, alices = lab.workspace, f"{lab.folder}/alice/dflashctl/project"

    assert need(lab, "first", 1, "--deploy")["gpu_ids"] == [0]
    flags = ["-H", "alice", "--deploy", "--tag", "chosen", "--gpus", "0", "--after"]
    chosen = lab.run("launch", *flags, "--", *HOLDING)
    assert "GPU 0, which a run of the user root" in chosen.out
    assert need(lab, "large", 2)["state"] == "queued"
    assert need(lab, "small", 1, "-H", "alice")["state"] == "queued"  # though GPU 1 is free

    lab.release_job("first")
    waits_for(lab, "large", "(1 free); the others are taken by a run of the user alice")
    lab.workspace = alices
    assert given(lab, "chosen") == "0"
    lab.release_job("chosen")
    lab.workspace = roots
    assert given(lab, "large") == "0,1"
    [other] = lab.run("gpus", "-H", "alice", "--json").json["others"]
    assert ("the user root" in other["user"], other["gpu_ids"]) == (True, [0, 1])
    assert lab.status("-H", "alice", "--tag", "small")["state"] == "queued"
    lab.release_job("large")
    lab.workspace = alices
    assert given(lab, "small") == "0"


@in_container
def test_a_run_that_named_no_gpus_gives_way_to_its_own_tag(lab):
    lab.set_gpus(gpus=cards(9000, 9000))
    old = lab.launch("hold", tag="t", flags=["--json"]).json
    assert need(lab, "t", 1)["state"] == "queued"  # the memory that stays is a stranger's
    assert lab.status("--run", old["run"])["state"] == "stopped"
    lab.set_gpus(gpus=cards(9000, 0))
    assert given(lab, "t") == "1"

    # The same from the queue, once the other tag's run has ended.
    lab.set_gpus(gpus=cards(9000, 9000))
    old = lab.launch("hold", tag="u", flags=["--json"]).json
    need(lab, "u", 2)
    assert lab.status("--run", old["run"])["state"] == "running"
    lab.release_job("t")
    waits_for(lab, "u", "(0 free); the others are taken by a process that")
    assert lab.status("--run", old["run"])["state"] == "stopped"
    lab.set_gpus(gpus=cards(0, 0))
    assert given(lab, "u") == "0,1"


@in_container
def test_a_restart_keeps_its_gpu_and_a_cancel_needs_no_disk(lab):
    lab.sh("mount -t tmpfs -o size=30m tmpfs /workspace")
    lab.set_gpus(gpus=cards(0))
    lab.configure(restarts=1, command="mkdir once && set -- steps:3 exit:1; python3 job.py")
    flags = ["--tag", "s", "--param", "n=1,2,3,4", "--need-gpus", "1", "--deploy"]
    lab.run("sweep", *flags, "--", "say:n={n}", "hold")
    wait_for(lambda: "n=1" in lab.sh("cat /workspace/train_s-1.log", check=False))
    assert lab.sh("ls /workspace/runs").split() == ["s-1"]

    lab.sh("cat /dev/zero > /workspace/fill", check=False)
    assert lab.run("stop", "--tag", "s-2", "--json").json["cancelled"] == ["s-2"]
    # A full ZFS may refuse even to remove a file.
    lab.sh("cd /workspace/.dflashctl; for d in queue unfinished; do mount -B -o ro $d $d; done")
    assert "cannot cancel s-3" in lab.run("stop", "--tag", "s-3", code=3).err
    assert lab.run("stop", "--all", "--json").json["cancelled"] == ["s-3", "s-4"]
    assert workers(lab) == []


@on("container-fabric")
def test_a_sweep_shares_one_worker_and_comes_back_after_a_reboot(lab):
    lab.set_gpus(gpus=cards(0, 0))
    flags = ["--tag", "s", "--param", "n=1,2,3", "--param", "m=a,b", "--env", "M={m}"]
    sweep = ["sweep", *flags, "--need-gpus", "1", "--", "say:n={n}", "env:M", *HOLDING]
    trials = lab.run(*sweep[:1], "--deploy", "--json", *sweep[1:]).json["trials"]
    assert [trial["tag"] for trial in trials] == [f"s-{n}-{m}" for n in "123" for m in "ab"]
    assert (given(lab, "s-1-a"), given(lab, "s-1-b")) == ("0", "1")
    assert "n=1\nM=b\n" in lab.log("s-1-b")
    assert len(workers(lab)) == 1
    assert "live or queued: s-2-a" in lab.run(*sweep, code=1).err

    assert lab.run("stop", "--tag", "s-2-a", "--json").json["cancelled"] == ["s-2-a"]
    lab.release_job("s-1-a")
    assert given(lab, "s-2-b") == "0"
    lab.pve.reboot_container()
    resumed = lab.run("resume", "--json").json["resumed"]
    assert [(one["tag"], one["state"], one["gpu_ids"]) for one in resumed] == [
        ("s-1-b", "running", [1]),
        ("s-2-b", "running", [0]),
        ("s-3-a", "queued", None),
        ("s-3-b", "queued", None),
    ]
    assert len(workers(lab)) == 1
    lab.release_job("s-1-b")
    assert given(lab, "s-3-a") == "1"
    assert "n=3\nM=a\n" in lab.log("s-3-a")
    assert lab.run("stop", "--queued", "--json").json["cancelled"] == ["s-3-b"]
    wait_for(lambda: not workers(lab))


def test_a_sweep_with_no_gpus_runs_in_turn_and_is_refused_whole(lab):
    def sweep(values, *flags, args=("say:{x}", "exit:0"), code=0):
        return lab.run("sweep", "-t", "s", "--param", f"x={values}", *flags, "--", *args, code=code)

    dry = sweep("a/1,b 2", "--dry-run")
    assert dry.out == "would queue 2 trials:\n  s-1  say:a/1 exit:0\n  s-2  'say:b 2' exit:0\n"
    assert "they have {y}" in sweep("1", args=["say:{y}"], code=2).err
    many = ",".join(map(str, range(2001)))
    assert "the limit is 2,000" in sweep(many, code=2).err
    assert not lab.file("").exists()

    lab.configure(smoke="echo ran >> ~/smoked; test -e passes")
    assert "failed its smoke test" in sweep("a/1,b 2", "--deploy", code=1).err
    assert not lab.file(".dflashctl/queue").exists()
    lab.write("passes", "")
    sweep("a/1,b 2", "--deploy")
    assert lab.sh("cat ~/smoked") == "ran\n" * 2
    first, second = sorted(lab.run("wait", "s-*", "--json").json["runs"], key=lambda r: r["tag"])
    assert first["started"] + first["seconds"] <= second["started"]
    assert "b 2\n" in lab.log("s-2")

    assert "the outputs of other values under s-2" in sweep("a/1,c/3", code=1).err
    lab.put("runs/s-blocked", "a file where the folder belongs")
    assert "s-blocked" in sweep("fine,blocked", code=3).err
    assert listed(lab).keys() == {"s-1", "s-2"}
