"""`top`, `plot` and `runs`."""

import json
import signal
import socket
from xml.etree import ElementTree

import yaml
from matplotlib import image

from tests.rig.waiting import wait_for

CARD = {"index": 0, "name": "NVIDIA H100", "memory.used": 40000, "memory.total": 80000}


def lines(*losses, first=1):
    return [f"say:step={n} loss={loss} tok/s={n}00" for n, loss in enumerate(losses, first)]


def add_host(lab, port):
    other = {"ssh": f"127.0.0.1:{port}", "connect_timeout": "1h", "ssh_config": "/dev/null"}
    lab.write("hosts.yaml", yaml.safe_dump({"hosts": {"away": other, "lab": lab.settings}}))


def test_top_shows_a_host_while_another_gives_no_answer(lab):
    lab.env["TOKEN"] = "s3cr3t-t0k3n"
    lab.configure(env={"KEY": "${TOKEN}"})
    lab.set_gpus(gpus=[CARD])
    lab.launch("steps:5", "hold", "thread:drafter-1", "env:KEY", "say:[red]\x1b]0;x\x07end", "hold")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        add_host(lab, silent.getsockname()[1])
        terminal = lab.terminal("top")
        for text in ("connecting...", "running", "H100", "step=5/9999", "tok/s", "┤"):
            terminal.expect(text)
        lab.release_job()
        for text in ("degraded", "thread drafter-1 died", "KEY=***", "[red]end"):
            terminal.expect(text)
        terminal.type("q")
        assert terminal.finish() == 0
    assert any("\u2800" < character <= "\u28ff" for character in terminal.text)
    assert "\x1b[?1049l" in terminal.text  # the screen is as it was


def test_top_once_and_as_json(lab):
    assert "no runs yet" in lab.run("top").out
    lab.launch(*lines(3, 2), "hold", flags=["--wait"])
    lab.launch(tag="side", flags=["--session", "side"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        add_host(lab, closed.getsockname()[1])
        away, here = lab.run("top", "--once", "--json", code=3).json["hosts"]
    assert "cannot reach 127.0.0.1" in away["error"]
    assert [run["tag"] for run in here["runs"]] == ["side", "tl"]
    assert here["runs"][1]["curves"] == {
        "loss": [[1, 3], [2, 2]],
        "tokens_per_s": [[1, 100], [2, 200]],
    }

    lab.set_gpus(hang=600)
    following = lab.start("top", "-H", "lab", "--json")
    wait_for(lambda: following.out.count("\n") >= 2)
    following.signal(signal.SIGINT)
    first = json.loads(following.finish(code=130).out.splitlines()[0])
    assert (len(first["runs"]), first["warnings"]) == (2, ["nvidia-smi has not answered yet"])


def test_plot_joins_a_tags_resumed_runs_and_draws_several_tags(lab):
    for tag, said in (("a", lines(7, 7)), ("a", lines(9, 8, 5)), ("a", lines(4, 1, first=3))):
        lab.launch(*said, "exit:0", tag=tag, flags=["--wait"])
    lab.launch(*lines(1, 9), "exit:0", tag="b", flags=["--wait"])

    [curves] = lab.run("plot", "a", "--json").json["curves"]
    assert curves["loss"] == [[1, 9], [2, 8], [3, 4], [4, 1]]

    title, *rows, axis = lab.run("plot", "--tag", "a", "--tag", "b").out.splitlines()
    assert (title, axis.split()) == ("loss   * a (1)   o b (9)", ["step", "1", "4"])
    top, bottom = (row.partition("┤") for row in (rows[0], rows[-1]))
    assert (top[0].strip(), top[2][0], bottom[0].strip(), bottom[2][0]) == ("9", "*", "1", "o")
    assert bottom[2].endswith("*")

    lab.run("plot", "a", "b", "-o", "loss.PNG")
    pixels = (image.imread(lab.project / "loss.PNG") * 255).round().reshape(-1, 4)
    for colour in ((31, 119, 180, 255), (255, 127, 14, 255)):
        assert (pixels == colour).all(axis=1).sum() > 1000
    lab.run("plot", "--metric", "tokens_per_s", "--log-y", "-o", "rate.svg")
    assert {"tok/s", "b (200)"} <= set(
        ElementTree.parse(lab.project / "rate.svg").getroot().itertext()
    )

    assert "neither .png nor .svg" in lab.run("plot", "-o", "loss.gif", code=2).err
    assert "cannot write" in lab.run("plot", "-o", "none/loss.svg", code=2).err
    assert "the tag c has no run" in lab.run("plot", "c", code=2).err
    lab.launch("exit:0", tag="c", flags=["--wait"])
    assert "shows no loss" in lab.run("plot", code=1).err


def test_runs_lists_the_history(lab):
    assert lab.run("runs").out == "no runs yet\n"
    lab.launch(*lines(3, 2.5), "raise:Disk quota exceeded", flags=["--wait"], code=None)
    release = lab.wait_for_state("failed")["release"]
    lab.launch(*lines(1.25), "hold", tag="next", flags=["--wait"])

    halves = [row.split(release) for row in lab.run("runs").out.splitlines()[2:]]

    assert [(*before.split()[:2], *after.split()[3:]) for before, after in halves] == [
        ("2", "next", "1", "1.25", "running"),
        ("1", "tl", "2", "2.5", "failed:", "disk-full"),
    ]
    assert [run["tag"] for run in lab.run("runs", "-n", "1", "--json").json["runs"]] == ["next"]
    assert [run["tag"] for run in lab.run("runs", "-t", "tl", "--json").json["runs"]] == ["tl"]
