"""`restarts`, `on_unhealthy` and `notify`: what the host does with no laptop connected."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from tests.rig.kinds import in_container
from tests.rig.waiting import wait_for

RECORD = "cat >>notices"
OOM = "raise:CUDA out of memory. GPU 0 has a total capacity of 80 GiB"


def notices(lab, count):
    """The first `count` verdicts that `RECORD` got, once it has."""
    file = lab.file("runs/tl/notices")
    wait_for(lambda: file.exists() and file.read_text().count("\n") >= count)
    return [json.loads(line) for line in file.read_text().splitlines()]


def messages(status):
    return "\n".join(found["message"] for found in status["findings"])


@in_container
def test_a_degraded_run_is_saved_stopped_and_restarted_with_its_id_and_log(lab):
    lab.configure(restarts=2, notify=RECORD)
    run = lab.launch("checkpoint", "first:thread:drafter-1", flags=["--json"], code=None).json[
        "run"
    ]

    wait_for(lambda: "step=3/" in lab.log().partition("restart 1 of 2, after thread-died\n")[2])

    status = lab.status()
    assert (status["run"], status["state"], status["restarts"]) == (run, "running", 1)
    assert [found["id"] for found in status["findings"]] == ["restarted"]
    assert [lab.alive(pid) for pid in lab.pids()] == [False, True]
    assert lab.file("runs/tl/checkpoint").exists()
    assert "job.py" in lab.run("stacks", "--saved").out
    lab.run("stop")
    assert [notice["state"] for notice in notices(lab, 2)] == ["degraded", "stopped"]


def test_on_unhealthy_stop_ends_a_stalled_run_as_failed_with_its_stacks(lab):
    lab.configure(on_unhealthy="stop", stall_after=2, restarts=5, notify=RECORD)
    lab.launch("steps:2", "deadlock", code=None)
    status = lab.wait_for_state("failed")
    assert ([found["id"] for found in status["findings"]], status["restarts"]) == (["stalled"], 0)
    assert "weights.acquire()" in lab.run("status", code=1).out
    assert not lab.alive(lab.pids()[0])
    assert [notice["state"] for notice in notices(lab, 2)] == ["stalled", "failed"]


def test_what_a_restart_cannot_cure_is_not_restarted(lab):
    lab.configure(restarts=3)
    status = lab.launch("import:nothing", flags=["--wait", "--json"], code=1).json
    assert (status["state"], status["restarts"]) == ("failed", 0)
    assert "a restart cannot cure this: missing-module" in messages(status)


def test_restarts_run_out(lab):
    lab.configure(restarts=1, notify=RECORD)
    lab.launch("signal:SIGKILL", flags=["--wait"], code=1)
    status = lab.wait_for_state("failed")
    assert (status["exit_code"], status["restarts"], len(lab.pids())) == (137, 1, 2)
    assert "allows 1 restart" in messages(status)
    assert [notice["state"] for notice in notices(lab, 2)] == ["queued", "failed"]


def test_a_restart_waits_for_the_gpus_memory(lab):
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 3}, {"index": 1, "memory.used": 70000}])
    lab.configure(restarts=1)
    lab.launch(f"first:{OOM}", flags=["--wait", "--gpus", "1"], code=1)
    wait_for(lambda: "once the memory of GPU 1 is free" in messages(lab.status()))
    assert (lab.status()["state"], len(lab.pids())) == ("queued", 1)
    lab.set_gpus(gpus=[{"index": 0}, {"index": 1, "memory.used": 3}])
    lab.run("watch", "--until", "step=")


def test_a_restart_waits_for_its_port_and_stop_ends_the_wait(lab):
    lab.configure(restarts=1)
    with socket.create_server(("127.0.0.1", 0)) as old_run:
        port = old_run.getsockname()[1]
        error = f"raise:The server socket has failed to listen on any address. port: {port}, x"
        lab.launch(error, flags=["--wait"], code=1)
        wait_for(lambda: f"once port {port} is free" in messages(lab.status()))
        assert lab.run("stop", "--json").json["state"] == "stopped"
    assert len(lab.pids()) == 1


@in_container
def test_a_restart_waits_for_room_on_the_disk(lab):
    lab.sh("mount -t tmpfs -o size=120m tmpfs /workspace")
    lab.configure(restarts=1, command="test -e once || { touch once; exec yes >filler; }")
    lab.launch(code=None)
    wait_for(lambda: "once space on the disk at /workspace is free" in messages(lab.status()))
    lab.sh("rm /workspace/runs/tl/filler")
    assert lab.wait_for_state("succeeded")["restarts"] == 1


def test_notify_fires_once_for_each_verdict(lab):
    lab.configure(stall_after=5, notify=f"{RECORD}; env >env")
    lab.launch("steps:2", "hold", "train", "thread:target-0", "hold", "exit:0", code=None)
    for count in (1, 2, 3):
        notices(lab, count)
        lab.release_job()
    told = notices(lab, 4)
    assert [notice["state"] for notice in told] == ["stalled", "running", "degraded", "failed"]
    assert told[2]["text"].startswith("tl on lab: degraded after ")
    assert "thread target-0 died: RuntimeError: target-0 broke" in told[2]["text"]
    env = wait_for(lambda: lab.file("runs/tl/env").read_text())
    assert ("DFLASHCTL_TAG=tl" in env, "DFLASHCTL_RUN" in env) == (True, False)


def test_a_notify_that_hangs_or_fails_harms_nothing(lab):
    lab.env["TOKEN"] = "s3cr3t-t0k3n"
    command = 'grep -q degraded && { touch hung; sleep 600; }; echo "no: $HOOK" >&2; exit 7'
    lab.configure(notify=command, restarts=1, env={"HOOK": "${TOKEN}"})
    lab.launch("first:thread:drafter-0", code=None)
    wait_for(lambda: lab.file("runs/tl/hung").exists() and len(lab.pids()) == 2)
    del lab.env["TOKEN"]
    assert lab.run("stop", "--json").json["state"] == "stopped"
    wait_for(lambda: "`notify` exited with code 7: no: ***" in messages(lab.status()))
    wait_for(lambda: "gave no answer in 30s" in messages(lab.status()))


def test_the_webhook_of_the_docs(lab, need):
    need(not shutil.which("curl") and "it needs curl")
    page = (Path(__file__).parents[2] / "docs/restarts.md").read_text()
    command = next(line for line in page.splitlines() if line.startswith("notify: "))
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        lab.env["WEBHOOK"] = f"http://127.0.0.1:{server.server_port}/"
        lab.configure(notify=yaml.safe_load(command)["notify"], env={"WEBHOOK": "${WEBHOOK}"})
        lab.launch("exit:0")
        [post] = wait_for(lambda: posts)
    assert post["text"].startswith("tl on lab: succeeded")


def test_a_notify_that_bash_cannot_read_refuses_the_launch(lab):
    lab.configure(notify="echo 'open")
    assert "bash cannot read `notify`" in lab.launch(code=2).err


def test_a_job_whose_log_was_replaced_is_still_followed(lab):
    lab.configure(stall_after="10s", on_unhealthy="stop")
    lab.configure(command="for n in $(seq 80); do echo step=$n loss=1; sleep 0.2; done")
    lab.launch(flags=["--wait"])
    log = lab.file("train_tl.log")
    log.with_name("edited").write_bytes(log.read_bytes())
    log.with_name("edited").replace(log)
    status = lab.wait_for_state("succeeded")
    assert status["progress"]["step"] == 80
    assert [found["id"] for found in status["findings"]] == ["log-replaced"]


def test_an_unknown_error_is_restarted_until_it_comes_back_at_no_later_step(lab):
    lab.configure(restarts=5)
    lab.launch("steps:4", "raise:the shard is odd", code=None)
    status = lab.wait_for_state("failed")
    assert status["restarts"] == 1
    assert "the same error came back" in messages(status)
