"""The command line: arguments in, exit codes out.

Loading is most of a command's time, so each imports what it needs when it runs.
"""

import gc
import io
import sys

# Under each heading of --help: its commands, each with its module.
COMMANDS = {
    "Run": {
        "deploy": "deploy",
        "launch": "launch",
        "watch": "watch",
        "gpus": "gpus",
        "status": "status",
        "stop": "status",
        "pull": "pull",
    },
    "Look closer": {
        "diagnose": "diagnose",
        "stacks": "diagnose",
        "top": "plot",
        "plot": "plot",
        "exec": "exec",
        "shell": "exec",
        "attach": "exec",
    },
    "History": {
        "runs": "status",
        "releases": "releases",
        "diff": "releases",
        "rollback": "releases",
    },
    "Set up": {"init": "init", "setup": "setup", "doctor": "doctor", "check": "deploy"},
}
_NO_HEAD_START = ("check", "diagnose", "doctor", "init", "setup", "top")


def main() -> None:
    arguments = sys.argv[1:]
    named = [name for name in arguments[:1] if any(name in group for group in COMMANDS.values())]
    if named and named[0] not in _NO_HEAD_START and not {"-h", "--help"} & {*arguments}:
        from dflashctl.head_start import HEAD_START

        HEAD_START.begin(arguments)
    gc.set_threshold(100_000)  # imports make many objects, and no garbage
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from dflashctl.cli.app import build_app

    try:
        build_app(named)(prog_name="dflashctl")
    finally:
        gc.freeze()  # or the interpreter would spend 50 ms on its way out
