"""The check of NCCL, on two real ranks and their real children, with Gloo in its place."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks


@pytest.fixture
def start(tmp_path):
    """Returns each rank's stdout and stderr."""

    def run(fault, fault_without_p2p, **variables):
        store = forked_ranks.new_store()
        env = {name: value for name, value in os.environ.items() if name != "NCCL_P2P_DISABLE"}
        env |= forked_ranks.LOOPBACK | {"TORCHELASTIC_USE_AGENT_STORE": "True"} | variables
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
        command = [sys.executable, "-m", "tests.trainer.helpers.faulty_nccl", tmp_path]
        command += [fault, fault_without_p2p]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        ranks = [
            subprocess.Popen(command, cwd=tiny.ROOT, env=env | {"RANK": n}, **pipes) for n in "01"
        ]
        return [rank.communicate() for rank in ranks]

    return run


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_after_a_hang_all_ranks_go_on_without_p2p(start, tmp_path):
    for out, err in start("hang", "none"):
        assert out == "nccl 1 [[0.0], [1.0]]\n", err
        assert "warning: NCCL did not deliver a test pattern: it hung for 72 s\n" in err
        assert "warning: going on with NCCL_P2P_DISABLE=1" in err
    assert not is_running((tmp_path / "hung").read_text())


def test_after_a_crash_without_p2p_all_ranks_go_on_with_gloo(start):
    for out, err in start("none", "crash", NCCL_P2P_DISABLE="1"):
        assert out == "gloo 1 [[0.0], [1.0]]\n", err
        assert err.count("on rank 1, it died of signal 9") == 1
        assert "warning: going on with Gloo" in err


def test_one_wrong_value_makes_all_ranks_refuse_a_required_nccl(start):
    for out, err in start("wrong", "none", BACKEND="nccl"):
        assert "on rank 1, a broadcast gave wrong values" in out, err
        assert "\n  set NCCL_P2P_DISABLE=1; or turn off PCIe ACS" in out


def test_a_hung_child_ends_with_its_killed_rank(start, tmp_path):
    (_, err), _ = start("hang", "none", KILL_THE_RANK="1")
    assert "lost a peer rank while choosing a backend" in err
    while is_running((tmp_path / "hanging").read_text()):
        time.sleep(0.05)
