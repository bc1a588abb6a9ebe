"""The first code that the host's Python reads from stdin. It loads the agent from what follows.

The agent stays in memory, so `status` and `stop` work on a full disk and `gpus` leaves no trace.
This file has to parse on a Python that is too old, in order to say so.
"""

import os
import sys


def load() -> None:
    if sys.hexversion < 0x03090000:
        sys.exit("dflashctl: too old: Python " + sys.version.split()[0])
    if not os.path.isdir("/proc/self/fd"):
        sys.exit("dflashctl: not Linux")
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("dflashctl-agent")
    else:
        import tempfile

        descriptor, name = tempfile.mkstemp()
        os.unlink(name)
    with open(descriptor, "wb", closefd=False) as archive:
        archive.write(sys.stdin.buffer.read(int(sys.argv[1])))
    sys.path.insert(0, "/proc/self/fd/" + str(descriptor))
    __import__("dflashctl_agent.server", fromlist=["serve"]).serve()


if __name__ == "__main__":
    load()
