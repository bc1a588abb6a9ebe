"""The Python API."""

import re
import sys
from pathlib import Path

import pytest

import dflashctl
from tests.rig.lab import Background

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize(
    ("method", "arguments", "named"),
    [
        ("runs", {"limit": -1}, "limit"),
        ("exec", {"argv": ["echo", "a\0b"]}, "NUL"),
        ("watch", {"lines": -1}, "lines"),
        ("watch", {"lines": "5"}, "lines"),
        ("watch", {"log": "a\0b"}, "NUL"),
        ("doctor", {"patience": 0}, "above 0"),
        ("watch", {"timeout": "24001h"}, "1,000 days"),
    ],
)
def test_the_api_refuses_wrong_arguments_before_it_connects(lab, method, arguments, named):
    lab.configure(ssh="127.0.0.1:1")
    client = dflashctl.connect("lab", lab.project / "hosts.yaml")
    with pytest.raises(dflashctl.UsageError, match=named):
        getattr(client, method)(**arguments)


def run_script(lab, script):
    source = f"import dflashctl\nlab = dflashctl.connect()\n{script}"
    started = Background([sys.executable, "-c", source], lab.folder, cwd=lab.project, env=lab.env)
    return started.finish().out


def test_any_count_and_any_path_that_the_api_accepts_reach_the_host(lab):
    lab.launch("say:hello", "exit:0", flags=["--wait"])
    script = """
import pathlib
print(len(lab.runs(limit=10**30)))
lab.watch(log=pathlib.Path("train_tl.log"), grep="hel", lines=10**30, once=True, on_lines=print)
"""
    assert run_script(lab, script) == "1\nlab ['hello']\n"


def test_one_client_shows_the_source_of_the_release_that_runs_now(lab):
    lab.configure(command="python3 train.py")
    script = """
for seconds in (111, 222):
    open("train.py", "w").write(f"import time\\nprint('step=1'); time.sleep({seconds})")
    lab.launch("tl", deploy=True, wait=True)
    print(lab.stacks()["processes"][-1]["threads"][0]["frames"][0]["code"])
"""
    assert re.findall(r"sleep\((\d+)", run_script(lab, script)) == ["111", "222"]
