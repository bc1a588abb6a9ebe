"""A peer that stops answering while TCP stays up ends every command. A quiet command is not cut."""

import json
import os
import sys
from pathlib import Path

import yaml

from tests.rig.kinds import on_both_transports
from tests.rig.lab import Background
from tests.rig.proxmox import PORT
from tests.rig.waiting import wait_for

RELAY = Path(__file__).parents[1] / "rig/stalling_relay.py"
RELAY_PORT = 2223


def keep_alive(lab, interval, count):
    config = lab.pve.ssh / "config"
    options = f" ServerAliveInterval {interval}\n ServerAliveCountMax {count}\n"
    config.write_text(config.read_text().replace("Host pve", "Host *") + options)


def freeze_sessions(lab):
    """Stop the rig's sshd processes that serve a connection. The kernel keeps their TCP up."""
    script = "p=$(cat /run/sshd.pid); kill -STOP $(cat /proc/$p/task/$p/children)"
    lab.pve.run("sh", "-c", script)


def ended(command, code):
    wait_for(lambda: command.process.poll() is not None)
    return command.finish(code)


@on_both_transports
def test_a_frozen_sshd_is_noticed_and_a_quiet_command_is_not_cut(lab):
    lab.launch("steps:3", "hold", "say:after", "exit:0")
    usual = (lab.pve.ssh / "config").read_text()
    keep_alive(lab, 1, 3)
    quiet = lab.start("exec", "-v", "--", "sh", "-c", "echo ready; sleep 5; echo awake; sleep 600")
    watch, top = lab.start("watch"), lab.start("top", "--json")
    wait_for(lambda: "ready" in quiet.out)
    probes = quiet.err.count("cgroup.freeze")
    wait_for(lambda: "awake" in quiet.out and "step=3" in watch.out and top.out)
    assert quiet.err.count("cgroup.freeze") == probes  # the agent's heartbeats spare them
    assert "lost" not in watch.err
    (lab.pve.ssh / "config").write_text(usual)  # so only --timeout can end this one in 25 s
    impatient = lab.start("watch", "--timeout", "4")
    wait_for(lambda: "running" in impatient.err)

    freeze_sessions(lab)

    assert "pve gave no answer" in ended(impatient, 4).err
    assert "lost the connection" in ended(quiet, 3).err
    wait_for(lambda: "connected again" in watch.err)
    lab.release_job()
    assert ended(watch, 0).out.splitlines() == lab.log().splitlines()
    wait_for(lambda: "lost the connection" in top.out)
    wait_for(lambda: json.loads(top.out.splitlines()[-1])["error"] is None)


@on_both_transports
def test_transfers_end_when_a_relay_stops_forwarding(lab):
    release = lab.launch(flags=["--json"]).json["release"]
    lab.put("runs/tl/model", os.urandom(20_000_000))
    lab.write("blob", os.urandom(20_000_000))
    keep_alive(lab, 1, 2)
    argv = [*lab.pve.on_host(), sys.executable, RELAY, *map(str, (RELAY_PORT, PORT, 2_000_000))]
    relay = Background(argv, lab.folder)
    wait_for(lambda: relay.out)
    key = f"[127.0.0.1]:{RELAY_PORT} {lab.pve.host_key}\n"
    (lab.pve.ssh / "known_hosts").write_text((lab.pve.ssh / "known_hosts").read_text() + key)
    # Each alias has a connection of its own, so that the waits overlap.
    hosts = {
        name: lab.settings | {"ssh": f"{name}:{RELAY_PORT}"}
        for name in ("push", "stream", "pull", "exec")
    }
    hosts["stream"]["transfer"] = "stream"
    lab.write("hosts.yaml", yaml.safe_dump({"hosts": hosts}))

    with (lab.project / "blob").open("rb") as blob:
        commands = [
            lab.start("deploy", "-H", "stream"),
            lab.start("pull", "-H", "pull", "model"),
            lab.start("exec", "-H", "exec", "--", "wc", "-c", stdin=blob),
        ]
        push = lab.start("deploy", "-H", "push")

    for command in commands:
        assert "lost the connection" in ended(command, 3).err
    said = ended(push, 3).err
    assert "error: cannot reach 127.0.0.1 on port 2223" in said
    assert "transfer: stream" not in said
    lab.configure()
    assert lab.run("deploy", "--dry-run", "--json").json["previous"] == release
