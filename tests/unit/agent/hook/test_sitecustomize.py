"""The job's sitecustomize, in Pythons that die awkwardly."""

import shutil
import subprocess
import sys

import pytest

from dflashctl.agent.hook import sitecustomize

OUT_OF_DESCRIPTORS = """
import resource, threading
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
def leak(kept=[]):
    while True:
        kept.append(open("/dev/null"))
threading.Thread(target=leak, name="loader").start()
"""
OUTLIVED_BY_A_CHILD = """
import multiprocessing, time
multiprocessing.get_context("fork").Process(target=time.sleep, args=(9,)).start()
raise RuntimeError("boom")
"""


@pytest.mark.parametrize(
    ("script", "thread"),
    [(OUT_OF_DESCRIPTORS, "loader"), (OUTLIVED_BY_A_CHILD, "MainThread")],
    ids=["out of descriptors", "outlived by a child"],
)
def test_the_dead_thread_is_named(tmp_path, script, thread):
    shutil.copy(sitecustomize.__file__, tmp_path / "sitecustomize.py")
    command, env = [sys.executable, "-c", script], {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"Exception in thread {thread}:\nTraceback" in done.stderr
