"""torchrun's limit on a save, judged from the version of torch."""

from pathlib import Path

import pytest

from dflashctl.config.load import HostConfig
from dflashctl.config.settings import Settings
from dflashctl.host.connection import Host
from dflashctl.operations.doctor.context import Checkup
from dflashctl.operations.doctor.torch_stack import torchrun


@pytest.mark.parametrize(
    ("version", "command", "stop_timeout", "state"),
    [
        ("2.11.0+cu128", "torchrun --standalone train.py", 60, "warning"),
        ("2.9.1", "cd src && python -m torch.distributed.run train.py", 31, "warning"),
        ("2.11.0", "torchrun train.py", 30, "ok"),
        ("2.12.0", "/opt/venv/bin/torchrun train.py", 600, "ok"),
        ("3.0.0a0+git1", "torchrun train.py", 600, "ok"),
        ("2.11.0", "python not_torchrun.py", 60, "skipped"),
    ],
)
def test_an_old_torchrun_cuts_the_stop_timeout_short(version, command, stop_timeout, state):
    config = HostConfig("lab", Path(), Settings(command=command, stop_timeout=stop_timeout))
    python = {"path": "/opt/venv/bin/python", "modules": ["pip", "torch"]}
    result = torchrun(
        Checkup(Host(config, print), 1, {}, python=python, torch={"version": version})
    )
    assert result.state == state
    assert ("kills its workers 30s after SIGTERM" in result.message) == (state == "warning")
