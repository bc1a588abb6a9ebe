"""Full disks, dead servers, many clients and other users. Each ends in a true state."""

import fcntl
import os
import shutil
from pathlib import Path

from tests.rig.kinds import in_container, on_both_transports
from tests.rig.waiting import wait_for

AS_ALICE = "setpriv --reuid 1000 --regid 1000 --clear-groups"


@on_both_transports
def test_a_full_disk_on_the_proxmox_host_makes_a_deploy_stream(lab):
    lab.pve.run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", lab.pve.staging)
    lab.write("blob", blob := os.urandom(1_000_000))
    assert "so using `transfer: stream`" in lab.launch().err
    assert lab.file("runs/tl/blob").read_bytes() == blob
    assert lab.pve.run("ls", lab.pve.staging) == ""


@in_container
def test_a_full_disk_in_the_container_refuses_a_deploy_and_still_lets_a_pull_out(lab):
    lab.sh("mount -t tmpfs -o size=30m tmpfs /workspace")
    release = lab.launch("write:model", "hold", flags=["--json"]).json["release"]
    lab.sh("cat /dev/zero >/workspace/filler", check=False)
    lab.write("new.txt", "new")

    assert "the disk at /workspace has 0 B free" in lab.run("deploy", code=3).err
    status = lab.status()
    assert (status["release"], [f["id"] for f in status["findings"]]) == (release, ["disk-full"])
    assert lab.run("pull", "model", "--json").json["fetched"] == ["model"]
    lab.run("exec", "--", "rm", "/workspace/filler")
    assert lab.run("deploy", "--json").json["previous"] == release


@in_container
def test_a_disk_that_fills_in_the_midst_of_a_deploy(lab):
    lab.sh("mount -t tmpfs -o size=40m,nr_inodes=40 tmpfs /workspace")
    lab.configure(transfer="stream")
    release = lab.run("deploy", "--json").json["release"]
    for number in range(50):
        lab.write(f"data/{number}", os.urandom(200_000))
    assert "the disk is full" in lab.run("deploy", code=3).err
    assert lab.run("deploy", "--dry-run", "--json").json["previous"] == release


@in_container
def test_a_container_that_is_stopped_and_started(lab):
    lab.launch("write:model")
    lab.pve.stop_container()
    assert "is stopped" in lab.run("status", code=3).err
    lab.pve.start_container()
    assert lab.status()["state"] == "lost"
    assert lab.run("launch", "--json").json["state"] == "running"
    assert lab.file("runs/tl/model").exists()


def test_a_killed_tmux_server_stops_the_run_with_its_checkpoint_and_the_queue(lab):
    lab.launch("checkpoint")
    lab.launch(tag="next", flags=["--after"])
    lab.sh("kill -9 $(tmux display -p '#{pid}')")
    assert [f["id"] for f in lab.wait_for_state("stopped")["findings"]] == ["interrupted"]
    assert lab.status("--tag", "next")["state"] == "stopped"
    assert lab.file("runs/tl/checkpoint").read_text() == "saved"
    assert lab.run("launch", "--json").json["state"] == "running"


def test_a_stop_whose_agent_dies_is_finished_by_the_supervisor(lab):
    lab.configure(stop_timeout=2)
    lab.launch("stubborn")
    stop = lab.start("stop")
    wait_for(lambda: "stopping tl" in stop.err)
    pid = stop.process.pid
    wait_for(lambda: "waiting up to" in stop.err)
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), 9)
    stop.finish(code=3)
    lab.wait_for_state("stopped")
    assert not lab.alive(lab.pids()[0])


@on_both_transports
def test_eight_clients_race(lab):
    lab.configure(keep_releases=1)
    lab.launch("checkpoint")
    clients = []
    for number in range(8):
        project = shutil.copytree(lab.project, lab.folder / f"client{number}/project")
        (project / "version.txt").write_text(str(number))
        command = [["launch", "--deploy", "--tag", f"t{number}"], ["deploy"]][number % 2]
        clients.append(lab.start(*command, "--json", "--config", project / "hosts.yaml"))
    releases = [client.finish().json["release"] for client in clients]

    runs = lab.run("runs", "--json").json["runs"]
    assert sorted(run["state"] for run in runs) == ["running"] + ["stopped"] * 4
    assert lab.run("deploy", "--dry-run", "--json").json["previous"] in releases
    for number in range(0, 8, 2):
        assert lab.file(f"runs/t{number}/version.txt").read_text() == str(number)


@in_container
def test_another_user_can_neither_read_nor_swap_what_is_ours(lab):
    def attempts(folder):
        tries = {
            "list": f"ls {folder}",
            "read": f"cat {folder}/bundle || cat {folder}/current.json",
            "plant": f"touch {folder}/planted",
            "swap": f"mv {folder} {folder}.gone",
        }
        script = "; ".join(f"({line}) >/dev/null 2>&1 && echo {n}" for n, line in tries.items())
        return f"{AS_ALICE} sh -c '{script}; echo done'"

    with (lab.pve.lxc / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        deploy = lab.start("deploy")
        [bundle] = wait_for(lambda: list(lab.pve.staging.glob("*/bundle")))
        assert lab.pve.run("sh", "-c", attempts(bundle.parent)) == "done\n"
    deploy.finish(code=None)

    lab.launch()
    assert lab.sh(attempts("/workspace/.dflashctl")) == "done\n"
    assert lab.sh(attempts("/workspace/runs")) == "list\ndone\n"  # the attempts can succeed

    # Where anyone may rename in the workspace, it says so, and trusts no folder of another's.
    lab.file("").chmod(0o777)
    assert "chmod +t" in lab.run("deploy").err
    lab.sh(f"cd /workspace; {AS_ALICE} sh -c 'mv .dflashctl taken; mkdir .dflashctl'")
    assert "belongs to another user" in lab.run("launch", "--tag", "tl", code=3).err
