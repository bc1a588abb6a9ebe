"""The real command line, forked for each command from a process that has already imported it.

Imports are most of a command's time, and a thousand trials run many thousands of commands.
"""

import gc
import importlib
import json
import os
import pkgutil
import select
import subprocess
import sys
from pathlib import Path

import dflashctl
from dflashctl.cli import main
from dflashctl.host.payload import agent_payload
from tests.rig.lab import Result
from tests.rig.tripwire import arm


class ForkedCli:
    """It runs one command at a time, and ends with the lab."""

    def __init__(self, lab):
        self._lab = lab
        self._outputs = [lab.folder / f"forked.{name}" for name in ("out", "err")]
        program = "from tests.rig.forked_cli import serve; serve()"
        self._server = subprocess.Popen(
            [*lab.pve.on_host(Path(__file__).parents[2]), sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=lab.env,
        )

    def close(self):
        self._server.kill()
        self._server.communicate()

    def start(self, *arguments, stage=None):
        """With a stage, its agent halts there: see tripwire.py."""
        request = [arguments, stage, str(self._lab.project), *map(str, self._outputs)]
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self._pid = int(self._server.stdout.readline())

    def ended(self, seconds=0):
        return bool(select.select([self._server.stdout], [], [], seconds)[0])

    def kill(self):
        """With its ssh."""
        self._lab.pve.run("bash", "-c", f"kill -9 -- -{self._pid} 2>/dev/null || true")

    def finish(self, code=0):
        assert self.ended(300), "the command hangs"
        result = Result(int(self._server.stdout.readline()), *map(Path.read_text, self._outputs))
        assert code in (result.code, None), f"exit {result.code}\n{result.out}\n{result.err}"
        assert "Traceback" not in result.err, result.err
        return result

    def run(self, *arguments, code=0):
        self.start(*arguments)
        return self.finish(code)


def serve():
    for module in pkgutil.walk_packages(dflashctl.__path__, "dflashctl."):
        if not module.name.startswith(("dflashctl.agent", "dflashctl.__main__")):
            importlib.import_module(module.name)
    agent_payload("")  # which packs the agent, once
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            _become_the_command(*json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _become_the_command(arguments, stage, project, *outputs):
    os.setsid()
    os.chdir(project)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    # The inherited streams remember that they were pipes.
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    if stage is not None:
        arm(stage)
    sys.argv = ["dflashctl", *arguments]
    sys.exit(main())
