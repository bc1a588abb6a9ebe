"""A job that does what its arguments say, in order: `say:TEXT`, `hold`, `exit:3` and so on.

Unless one of them exits, it then prints a progress line ten times a second for ever.
"""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path


def say(text):
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def hold(_=""):
    """Until the test makes the file `go`."""
    while not Path("go").exists():
        time.sleep(0.02)
    Path("go").unlink()


def checkpoint(how):
    """On SIGTERM, take a while to save, or with `checkpoint:held`, as long as the test wants."""

    def save(*_):
        say("saving")
        hold() if how == "held" else time.sleep(0.3)
        say("still saving")
        Path("checkpoint").write_text("saved")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)


def strays(_):
    """Children that a process group would miss: in a new session, orphaned, with no variables."""
    say(f"pid {subprocess.Popen(['sleep', '600'], start_new_session=True).pid}")
    subprocess.run(
        "setsid sleep 600 & echo pid $!; env -i setsid sleep 600 & echo pid $!", shell=True
    )


def kill_thread(name):
    def forward():
        raise RuntimeError(f"{name} broke")

    thread = threading.Thread(target=forward, name=name)
    thread.start()
    thread.join()


def steps(count):
    for _ in range(int(count)):
        step = next(counter)
        say(f"step={step}/9999 loss={5 / step:.4f} tok/s=1234")
        time.sleep(0.1)


def train(_):
    """Like `hold`, but with progress."""
    while not Path("go").exists():
        steps(1)
    hold()


def deadlock(_):
    """Two threads, each of which holds the lock that the other wants."""
    weights, optimizer, both_hold = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def update():
        with weights:
            both_hold.wait()
            optimizer.acquire()

    def save():
        with optimizer:
            both_hold.wait()
            weights.acquire()

    threads = [threading.Thread(target=work, name=f"{work.__name__}-0") for work in (update, save)]
    for thread in threads:
        thread.start()
    threads[0].join()


def first(action):
    """Only in the first attempt of a run that is restarted."""
    if not Path("attempted").exists():
        Path("attempted").touch()
        act(action)


def fail(message):
    raise RuntimeError(message)


def act(argument):
    action, _, value = argument.partition(":")
    ACTIONS[action](value)


counter = itertools.count(1)
held_open = []
ACTIONS = {
    "say": say,
    "hold": hold,
    "checkpoint": checkpoint,
    "strays": strays,
    "thread": kill_thread,
    "steps": steps,
    "train": train,
    "deadlock": deadlock,
    "linger": lambda _: threading.Thread(target=hold).start(),
    "first": first,
    "raise": fail,
    "sleep": lambda seconds: time.sleep(float(seconds)),
    "signal": lambda name: os.kill(os.getpid(), signal.Signals[name]),
    "stubborn": lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "exit": lambda code: sys.exit(int(code)),
    "import": __import__,
    "write": lambda name: Path(name).write_text("output"),
    "open": lambda name: held_open.append(os.open(name, os.O_RDONLY | os.O_CREAT)),
    "env": lambda name: say(f"{name}={os.environ.get(name)}"),
    "leak": lambda name: int(os.environ[name]),
}

say(f"pid {os.getpid()}")
for argument in sys.argv[1:]:
    act(argument)
steps(10**9)
