"""`smoke`: a new release gets a short real run before the old run is stopped."""

import os
import signal

from tests.rig.damage import files_in
from tests.rig.kinds import in_container, on
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for

SMOKE = "echo $DFLASHCTL_TAG >> ~/smoked; python3 job.py $(cat smoke.txt)"


def launch(lab, smoke, *flags, code=0):
    lab.write("smoke.txt", smoke)
    return lab.launch(flags=flags, code=code)


def times_smoked(lab):
    return len(lab.sh("cat ~/smoked").split())


def leftovers(lab):
    """The scratch folders, and the processes that work in one or are named after one."""
    processes = lab.sh("ls -l /proc/*/cwd; cat /proc/*/cmdline | tr '\\0' ' '", check=False)
    folders = list(lab.file(".dflashctl/scratch").iterdir())
    return folders + [word for word in processes.split() if "scratch" in word and ".dfl" in word]


@in_container
def test_a_release_that_fails_leaves_the_old_run_alone(lab):
    lab.put("/root/shared/input", "linked")
    lab.put("/root/cache/kernel", "compiled")
    env = {"TORCHINDUCTOR_CACHE_DIR": "/root/cache", "TOKEN": "${TOKEN}"}
    lab.env["TOKEN"] = "a-secret-token"
    links = {"shared": "/root/shared"}
    lab.configure(smoke=SMOKE, env=env, links=links, copy_to="/root/copy", restarts=2)
    lab.configure(notify="touch /root/notified")
    assert "smoke" not in launch(lab, "exit:9", "--no-smoke").err.replace("smoke.txt", "")
    [pid] = lab.pids()
    before = [files_in(lab.file(path)) for path in ("runs", "/root/copy", "/root/cache")]

    lab.configure(
        smoke="cat shared/input; mkdir -p $TORCHINDUCTOR_CACHE_DIR; "
        f"touch $TORCHINDUCTOR_CACHE_DIR/new; {SMOKE}"
    )
    failed = launch(lab, "write:out env:TOKEN thread:loader exit:0", "--json", code=1)
    verdict = failed.json["smoke"]
    assert (verdict["state"], verdict["exit_code"]) == ("failed", 0)
    assert (verdict["findings"][0]["evidence"], verdict["restarts"]) == ("observed", 0)
    assert failed.json["tail"][-1] == "RuntimeError: loader broke"
    assert "loader broke" in failed.err
    assert "failed its smoke test" in failed.err
    assert "TOKEN=" in failed.out
    assert "a-secret-token" not in failed.out + failed.err
    kept = lab.file(verdict["log"]).read_text()
    assert kept.startswith("linked")
    assert "TOKEN=a-secret-token" in kept
    assert [files_in(lab.file(path)) for path in ("runs", "/root/copy", "/root/cache")] == before
    assert lab.pids() == [pid]
    assert lab.alive(pid)
    assert not leftovers(lab)
    assert not lab.file("/root/notified").exists()
    assert len(lab.run("runs", "--json").json["runs"]) == 1

    assert "the smoke test passed" in launch(lab, "exit:0").err
    assert not lab.alive(pid)
    assert times_smoked(lab) == 2
    lab.run("launch", "--tag", "next", "--after")
    assert times_smoked(lab) == 2
    lab.configure(smoke=f"true; {SMOKE}")  # the same release, with another command
    lab.run("launch", "--tag", "later", "--after")
    assert times_smoked(lab) == 3
    lab.configure(smoke="if")
    assert "bash cannot read `smoke`" in lab.run("launch", code=2).err


@on("container-fabric")
def test_nothing_is_left_however_it_is_cut_short(lab):
    lab.configure(smoke=f"mkdir -p a/b; chmod 0 a; {SMOKE}", keep_releases=1)
    lab.write("smoke.txt", "strays stubborn say:holding hold exit:0")

    def start():
        command = lab.start("launch", "--deploy", "--tag", "tl")
        logs = lab.file(".dflashctl/scratch")
        wait_for(lambda: any("holding" in log.read_text() for log in logs.glob("*/*.log")))
        assert leftovers(lab)
        return command

    def cleaner_and_agent():
        """The pids of the process that is to remove this scratch workspace, and of its parent."""
        [name] = os.listdir(lab.file(".dflashctl/scratch"))
        found = lab.sh(f"grep -la 'pyz.scratc[h].{name}' /proc/[0-9]*/cmdline", check=False)
        [pid] = (path.split("/")[2] for path in found.split())
        return pid, lab.sh(f"cut -d' ' -f4 /proc/{pid}/stat").strip()

    command = start()
    command.signal(signal.SIGINT)
    command.finish(None)  # nsenter stands between, and dies of the signal itself
    wait_for(lambda: "nothing was launched" in command.err)
    wait_for(lambda: not leftovers(lab))

    command = start()
    lab.sh(f"kill -9 {cleaner_and_agent()[1]}")
    command.finish(3)
    wait_for(lambda: not leftovers(lab))

    command = start()
    lab.sh(f"kill -9 {cleaner_and_agent()[0]}")  # as in a reboot, nothing is left to clean up
    lab.pve.cut_connections()
    command.finish(3)
    assert leftovers(lab)

    lab.configure(smoke_timeout="1s")
    assert "did not end in 1s" in lab.run("launch", "--tag", "tl", code=1).err
    assert not leftovers(lab)
    assert not lab.file("runs").exists()


@in_container
def test_it_takes_only_free_gpus_and_keeps_no_launch_waiting(lab):
    used = [0, 0, 5000]
    lab.set_gpus(gpus=[{"index": i, "memory.used": mib} for i, mib in enumerate(used)])
    lab.configure(smoke=f"echo [$CUDA_VISIBLE_DEVICES] >> ~/gpus; {SMOKE}", keep_releases=1)
    launch(lab, "", "--no-smoke", "--gpus", "0")
    lab.write("smoke.txt", "say:holding hold exit:0")
    first = lab.start("launch", "--deploy", "--tag", "tl", "--gpus", "0", "--json")
    scratch = lab.file(".dflashctl/scratch")
    wait_for(lambda: any("holding" in log.read_text() for log in scratch.glob("*/*.log")))
    [folder] = scratch.glob("*/runs/*")
    assert "on GPU 1\n" in first.err

    for _ in range(3):  # these deploys would prune the release that is being tested
        lab.write("smoke.txt", f"exit:0 say:{_}")
        lab.run("deploy")
    lab.configure(smoke=lab.settings["smoke"] + "; exit 1")
    second = lab.run("launch", "--tag", "other", "--session", "other", code=1)
    assert "with no GPU, since all are taken by" in second.err
    assert lab.sh("cat ~/gpus").split() == ["[1]", "[]"]

    flags = ["--tag", "next", "--need-gpus", "1", "--no-smoke", "--json"]
    assert lab.run("launch", *flags).json["state"] == "queued"
    wait_for(lambda: folder.name in lab.status("--tag", "next")["findings"][0]["message"])
    flags = ["--tag", "chosen", "--session", "chosen", "--gpus", "1", "--after", "--no-smoke"]
    assert f"GPU 1, which the run of {folder.name} has" in lab.run("launch", *flags).out
    lab.run("stop", "--tag", "chosen")

    (folder / "go").touch()
    assert f"smoke-{first.finish().json['release']}" == folder.name
    assert lab.wait_for_state("running", "next")["gpu_ids"] == [1]


def test_a_question_comes_before_the_test_and_does_not_repeat_it(lab):
    lab.configure(smoke=SMOKE)
    lab.sh("tmux new -d -s train sleep 600; touch ~/smoked")
    lab.write("smoke.txt", "exit:0")
    terminal = lab.terminal("launch", "--deploy", "--tag", "tl")
    terminal.expect("[y/N]")
    assert times_smoked(lab) == 0
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert times_smoked(lab) == 1


@in_container
def test_a_group_stops_nothing_until_every_member_has_passed(lab):
    pair = Pair(lab)
    pair.configure(smoke="test ! -e /root/broken")
    lab.launch()
    logs = [pair.log(member).splitlines()[0] for member in "ab"]
    lab.write("new.txt", "")
    pair.sh("b", "touch /root/broken")
    failed = lab.launch(flags=["--json"], code=1)
    assert failed.json["error"].startswith("b: release")
    assert failed.json["smoke"]["exit_code"] == 1
    assert pair.states() == ["running", "running"]
    assert [pair.log(member).splitlines()[0] for member in "ab"] == logs
