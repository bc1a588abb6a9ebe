"""`exec`, `shell` and `attach`."""

import json
import os
import signal

import pytest

from tests.rig.kinds import here_and_in_container, on_every_host, on_three_hosts
from tests.rig.waiting import wait_for

WORDS = ['it\'s "$(touch pwned)" `id`; && \\ é☃\nline', "", "-rf", "--tag", "*"]


@on_every_host
def test_arguments_bytes_and_the_exit_code_pass_intact(lab):
    lab.env["TOKEN"] = "from the laptop"
    lab.configure(env={"TOKEN": "${TOKEN}"})
    lab.launch(flags=["--gpus", "1"])
    program = (
        "import json, os, shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer);"
        "names = 'TOKEN', 'DFLASHCTL_TAG', 'CUDA_VISIBLE_DEVICES', 'DFLASHCTL_RUN';"
        "print(json.dumps([sys.argv[1:], os.getcwd(), *map(os.getenv, names)]), file=sys.stderr);"
        "sys.exit(42)"
    )
    data = os.urandom(20_000_000)

    done = lab.pipe("exec", "--", "python3", "-c", program, *WORDS, input=data)

    assert (done.returncode, done.stdout == data) == (42, True)
    assert json.loads(done.stderr.splitlines()[-1]) == [
        WORDS,
        f"{lab.workspace}/runs/tl",
        *("from the laptop", "tl", "1", None),
    ]


def test_how_a_command_ends(lab):
    assert "no tag's folder yet" in lab.run("exec", "--", "true").err
    assert "bash -c" in lab.run("exec", "--", "ls | wc", code=127).err
    lab.run("exec", "--", "/etc/passwd", code=126)
    lab.run("exec", "--", "sh", "-c", "kill -9 $$", code=137)
    assert lab.run("exec", "--", "sh", "-c", "sleep 600 & echo left").out == "left\n"
    assert lab.pipe("exec", "--", "head", "-c3", input=bytes(50_000_000)).stdout == bytes(3)
    assert lab.pipe("shell", input=b"echo $((6 * 7)); exit 5").stdout == b"42\n"
    assert "no command" in lab.run("exec", code=2).err
    assert "needs a Unix terminal" in lab.run("attach", code=2).err


@here_and_in_container
def test_ctrl_c_ends_the_command_and_not_the_run(lab):
    lab.launch()
    command = lab.start("exec", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = wait_for(lambda: command.out.strip())
    command.signal(signal.SIGINT)
    wait_for(lambda: not lab.alive(pid))
    assert lab.status()["state"] == "running"


@on_three_hosts
def test_shell_on_a_pty_with_a_resize(lab):
    lab.launch()
    terminal = lab.terminal("shell")
    wait_for(lambda: not terminal.echoes())
    terminal.type("echo at $PWD as $DFLASHCTL_TAG; stty size\r")
    terminal.expect(f"at {lab.workspace}/runs/tl as tl\r\n40 100")
    terminal.type("until test \"$(stty size)\" != '40 100'; do sleep 0.05; done; stty size\r")
    terminal.resize(33, 77)
    terminal.expect("33 77")
    terminal.type("sh -c 'echo $((40 + 2)); exec sleep 600'\r")
    terminal.expect("42\r")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.type("exit 7\r")
    assert terminal.finish() == 7
    assert terminal.echoes()


@on_three_hosts
def test_attach_with_a_resize_a_new_window_and_a_detach(lab):
    def size():
        return lab.sh("tmux list-clients -F '#{client_width}x#{client_height}'").strip()

    lab.env["TOKEN"] = "s3cret-value"
    lab.configure(env={"TOKEN": "${TOKEN}", "PLAIN": "a b;"})
    lab.launch()
    terminal = lab.terminal("attach")
    terminal.expect("step=")
    assert size() == "100x40"
    terminal.resize(30, 120)
    wait_for(lambda: size() == "120x30")

    terminal.type("\x02c")
    wait_for(lambda: lab.sh("tmux list-windows -t =train:").count("\n") == 2)
    terminal.type('echo "$PWD,$PLAIN,$TOKEN" > seen; exit\r')
    seen = wait_for(lambda: lab.sh(f"cat {lab.workspace}/runs/tl/seen", check=False))
    assert seen == f"{lab.workspace}/runs/tl,a b;,\n"
    terminal.type("\x02d")

    assert terminal.finish() == 0
    assert "detached" in terminal.text
    assert lab.status()["state"] == "running"
    lab.run("stop")
    ended = lab.terminal("attach")
    assert ended.finish() == 2
    assert "no tmux session any more" in ended.text


def test_attach_reaches_a_window_that_has_outlived_the_run(lab):
    lab.launch()
    lab.sh("tmux new-window -t =train: 'echo left behind; sleep 600'")
    lab.run("stop")
    lab.terminal("attach").expect("left behind")


@pytest.mark.parametrize("command", ["exec -- echo hi", "runs", "runs --json"])
def test_output_onto_a_full_disk_is_an_error_and_no_traceback(lab, command):
    lab.cli = ["sh", "-c", '"$@" >/dev/full', "sh", *lab.cli]
    said = lab.run(*command.split(), code=1).err
    assert said.endswith("disk is full\n  free some space, and try again\n")
