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


def test_the_api_refuses_wrong_arguments_before_it_connects(lab):
    lab.configure(ssh="127.0.0.1:1")
    client = dflashctl.connect("lab", lab.project / "hosts.yaml")
    for call in (lambda: client.runs(limit=-1), lambda: client.exec(["echo", "a\0b"])):
        with pytest.raises(dflashctl.UsageError):
            call()
