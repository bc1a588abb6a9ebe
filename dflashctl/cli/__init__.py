"""The command line. Each command is the function of its name, in the file of its name.

Imports are most of a command's time, so each command imports what it needs when it runs.
"""

import gc
import io
import os
import sys

# The commands under each heading of --help.
COMMANDS = {
    "Main": ("deploy", "launch", "watch", "gpus"),
    "Control runs": ("sweep", "status", "wait", "stop", "resume"),
    "Inspect": ("logs", "diagnose", "stacks", "top", "plot"),
    "Reach the host": ("exec", "shell", "attach", "forward"),
    "Files": ("push", "pull", "du", "rm"),
    "History": ("runs", "releases", "diff", "rollback"),
    "Set up": ("init", "setup", "doctor", "check"),
}
_NO_HEAD_START = ("check", "diagnose", "doctor", "init", "setup", "top")


def main() -> None:
    _prepare_streams()
    arguments = sys.argv[1:]
    named = [name for name in arguments[:1] if any(name in group for group in COMMANDS.values())]
    if named and named[0] not in _NO_HEAD_START and not {"-h", "--help"} & {*arguments}:
        from dflashctl.head_start import HEAD_START

        HEAD_START.begin(arguments)
    gc.set_threshold(100_000)  # imports make many objects, and no garbage
    from dflashctl.cli.app import build_app

    try:
        build_app(named)(prog_name="dflashctl")
    finally:
        gc.freeze()  # saves 50 ms of garbage collection at exit


def _prepare_streams() -> None:
    """Reopen a closed stream (`>&-`) on the null device, before a pipe can take its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        if mode == "w" and isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
