"""What a command line is expected to do, and the Python API."""

import re
import sys
from pathlib import Path

import pytest

import dflashctl
from tests.rig.kinds import on_both_transports
from tests.rig.lab import Background

ROOT = Path(__file__).parents[2]
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|9[0-7])[;m]")
SECRET = "hf_s3cret-from-the-laptop"


def test_version(lab):
    assert re.fullmatch(r"dflashctl \d+\.\d+\.\d+\n", lab.run("--version").out)


def test_colour_on_a_terminal_but_not_with_no_color_or_in_a_pipe(lab):
    lab.launch()
    for arguments in (["status"], ["releases"], ["--help"]):
        lab.env.pop("NO_COLOR", None)
        piped = lab.run(*arguments)
        assert "\x1b" not in piped.out + piped.err
        for no_color in (False, True):
            lab.env |= {"NO_COLOR": "1"} if no_color else {}
            terminal = lab.terminal(*arguments)
            terminal.finish()
            assert bool(COLOUR.search(terminal.text)) != no_color


def test_bash_completes_commands_hosts_and_tags(lab):
    lab.launch(tag="sweep-1")
    lab.env["PATH"] = f"{Path(sys.executable).parent}:{lab.env['PATH']}"
    terminal = lab.terminal(program=["bash", "--norc"])
    terminal.type(f"source <({sys.executable} -m dflashctl --show-completion); echo $((6*7))\n")
    terminal.expect("42")
    for keys, completed in (("dflashctl stat", "status"), ("-H l", "-H lab"), ("-t sw", "sweep-1")):
        terminal.type(keys + "\t")
        terminal.expect(completed)
        terminal.type(" ")
    terminal.type("\n")
    terminal.expect("train_sweep-1.log")


@on_both_transports
def test_a_secret_reaches_the_job_and_is_nowhere_else_even_queued_and_with_v(lab):
    def visible():
        lab.env["TOKEN"] = "another"  # so that nothing masks it
        inside = lab.sh(
            "cat /proc/[0-9]*/cmdline /proc/$(tmux display -p '#{pid}')/environ; tmux show-env -g;"
            "for s in $(tmux ls -F '#S'); do tmux show-env -t =$s:; tmux capture-pane -pt =$s:;"
            "tmux list-panes -t =$s: -F '#{pane_start_command}'; done",
            check=False,
        )
        lab.env["TOKEN"] = SECRET
        return inside + lab.pve.run("sh", "-c", "cat /proc/[0-9]*/cmdline; true")

    lab.env["TOKEN"] = SECRET
    lab.configure(env={"HF_TOKEN": "${TOKEN}"}, notify="cat >/dev/null")
    lab.write("uses.py", "import os\nprint(os.environ['HF_TOKEN'][::-1])\nimport job\n")
    lab.configure(command="python3 uses.py")
    runs = [lab.launch("hold", "exit:0", flags=["-v"])]
    runs += [lab.launch("exit:0", tag="next", flags=["--after", "-v"])]
    runs += [lab.run("-v", "exec", "--", "true"), lab.run("doctor", "-v", code=None)]
    seen = visible()
    assert "wait 2-" in seen
    lab.release_job()
    lab.wait_for_state("succeeded", tag="next")

    assert SECRET[::-1] in lab.log()
    assert SECRET[::-1] in lab.log("next")
    for shown in ("pct exec 200 -- python3", "pct push 200", "tmux new-session"):
        assert shown in runs[0].err
    assert SECRET not in seen + "".join(run.out + run.err for run in runs)
    files = (path for path in lab.folder.rglob("*") if path.is_file() and not path.is_symlink())
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_an_import_that_the_job_lacks_is_a_warning_at_launch(lab):
    lab.write("start.sh", "python3 -m app\n")
    lab.write("app/__main__.py", "import json\nfrom . import model\n")
    lab.write(
        "app/model.py",
        "import job\nimport no_such_package\n"
        "try:\n    import an_option\nexcept ImportError:\n    pass\n",
    )
    lab.write("unused.py", "import never_reached\n")
    lab.configure(command="bash start.sh")
    [warning] = re.findall("warning: .*", lab.launch().err)
    assert warning.startswith("warning: app/model.py:2 imports no_such_package, which is neither")
    assert lab.status()["state"] == "running"


def test_syntax_too_new_for_the_jobs_python_is_a_warning(lab, oldest_python):
    lab.write("new.py", "x = 1\nmatch x:\n    case 1: pass\n")
    lab.configure(python=oldest_python, command="python3 new.py")
    assert "warning: new.py:2: the job's Python 3.9 refuses it" in lab.run("deploy").err
    assert "new.py:2: the job's Python 3.9" in lab.run("launch", "--tag", "tl", code=1).err


def test_the_example_of_the_api_runs(lab):
    [example, *_] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    lab.write(
        "train.py",
        "import sys, time\nprint(f'step=1 loss={sys.argv[2]}')\n"
        "time.sleep(2)\nopen('metrics.jsonl', 'w')",
    )
    lab.configure(command="python3 train.py")
    script = Background([sys.executable, "-c", example], lab.folder, cwd=lab.project, env=lab.env)
    assert script.finish().out == "lr-1e-4 succeeded 0.0001\nlr-6e-4 succeeded 0.0006\n"
    assert (lab.project / "outputs/lr-6e-4/metrics.jsonl").exists()


def test_the_api_refuses_wrong_arguments_before_it_connects(lab):
    lab.configure(ssh="127.0.0.1:1")
    client = dflashctl.connect("lab", lab.project / "hosts.yaml")
    for call in (lambda: client.runs(limit=-1), lambda: client.exec(["echo", "a\0b"])):
        with pytest.raises(dflashctl.UsageError):
            call()


def test_crlf_in_the_first_line_of_a_python_script_is_named(lab):
    lab.write("run.py", "#!/usr/bin/env python3\r\nprint(1)\r\n", 0o755)
    lab.configure(command="./run.py")
    assert "CRLF" in lab.launch(flags=["--json"], code=1).json["findings"][0]["advice"]


def test_no_break_spaces_are_named(lab):
    lab.configure(command="python3\xa0job.py")
    assert "no-break" in lab.launch(flags=["--json"], code=1).json["findings"][0]["advice"]
    lab.write("hosts.yaml", "default:\xa0lab\nhosts: {lab: }\n")
    assert "no-break" in lab.run("check", code=2).err
