"""Run a shell script where the agent cannot: on a host with no Python, or the Proxmox host.

A script travels on the stdin of `sh`, so it shows in no command line, and pct cannot garble it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.text import clean_bytes
from dflashctl.host.machine import Machine
from dflashctl.host.transport import Command
from dflashctl.host.watchdog import Watchdog

# A user who is not root has no /usr/sbin on the PATH.
IS_PROXMOX = "{ command -v pct >/dev/null || test -x /usr/sbin/pct || test -d /etc/pve/nodes; }"

_BEGIN, _END = "dflashctl-script-begins", "dflashctl-script-ends "
# If the connection drops, the second `cat` takes the output, so that dpkg is not cut off midway.
_FRAME = """{{ trap '' HUP; echo {begin}
{{ (
{script}
); printf '\\n{end}%s\\n' $?; }} </dev/null 2>&1 | {{ cat || cat >/dev/null; }}
exit; }}
"""
_TIMEOUT = 90


class ScriptResult(NamedTuple):
    code: int
    lines: list[str]  # stdout and stderr together, without the empty ones

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def values(self, key: str) -> list[str]:
        """Return the value of each output line of the form `key=value`."""
        return [line[len(key) + 1 :] for line in self.lines if line.startswith(f"{key}=")]

    def value(self, key: str) -> str:
        return next(iter(self.values(key)), "")


def run_outside(machine: Machine, script: str) -> ScriptResult:
    """Run a script on the machine itself, which for a container is the Proxmox host."""
    return _run_script(machine, machine.transport.start(["sh", "-s"]), script, None, _TIMEOUT)


def run_inside(
    machine: Machine,
    script: str,
    on_line: Callable[[str], None] | None = None,
    sudo: bool = False,
) -> ScriptResult:
    """Run a script where the jobs run. With `on_line` a person watches, so it has no timeout."""
    command = machine.start([*(["sudo", "-n"] if sudo else []), "sh", "-s"])
    return _run_script(machine, command, script, on_line, math.inf if on_line else _TIMEOUT)


def _run_script(
    machine: Machine,
    command: Command,
    script: str,
    on_line: Callable[[str], None] | None,
    timeout: float,
) -> ScriptResult:
    watchdog = Watchdog(machine, command)
    lines: list[str] = []
    try:
        with watchdog.watching(timeout):
            with suppress(OSError, EOFError):  # the read that follows finds out why
                framed = _FRAME.format(begin=_BEGIN, end=_END, script=script)
                watchdog.write(framed.encode(errors="surrogateescape"))
            for line in _lines(watchdog):
                if not watchdog.started:  # a login shell may print first
                    watchdog.started = line.endswith(_BEGIN)
                elif line.startswith(_END):
                    return ScriptResult(int(line.removeprefix(_END)), lines)
                elif line.strip():
                    lines.append(line)
                    if on_line:
                        on_line(line)
    finally:
        code, errors = command.finish(timeout=1)
    if watchdog.error:
        raise watchdog.error
    cause = machine.explain_route(code, errors) or machine.find_obstacle()
    raise cause or HostError(
        f"the host's shell ended early: {errors.strip() or f'exit code {code}'}",
        f"check that this works: {machine.as_typed('true')}",
    )


def _lines(watchdog: Watchdog) -> Iterator[str]:
    rest = b""
    with suppress(OSError):
        while chunk := watchdog.read(1 << 16):
            *whole, rest = (rest + chunk).replace(b"\r", b"\n").split(b"\n")
            yield from map(clean_bytes, whole)
