import subprocess
import sys

import pytest

# The main thread is asleep in the kernel when the other one takes the signal.
PROGRAM = """
import queue, signal, threading, time
from dflashctl.operations.background import Background, next_item

def work():
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    background = Background(work)
    {}
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("wait", ["background.result()", "next_item(queue.Queue())"])
def test_ctrl_c_ends_a_wait_even_if_another_thread_takes_the_signal(wait):
    command = [sys.executable, "-c", PROGRAM.format(wait)]
    assert subprocess.check_output(command, text=True, timeout=30) == "interrupted\n"
