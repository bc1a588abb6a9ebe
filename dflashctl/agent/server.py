"""The agent's main loop: answer requests from stdin until it ends."""

from __future__ import annotations

import errno
import importlib
import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Any

from .context import Context
from .errors import DflashctlError, HostError, kind_of
from .protocol import GREETING, Channel
from .text import redact

# Request name: the module that has a function of that name. Each loads only when asked for.
_HANDLERS = {
    "plan_deploy": "deploy",
    "commit_deploy": "deploy",
    "current_release": "deploy",
    "launch_defaults": "launch",
    "launch": "launch",
    "stop": "stop",
    "status": "status",
    "runs": "status",
    "diagnose": "diagnose",
    "stacks": "stacks",
    "watch": "watch",
    "overview": "overview",
    "curves": "overview",
    "gpus": "gpus",
}


def serve() -> None:
    # A launch finishes though its connection drops. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.chdir("/")
    channel = Channel(sys.stdin.buffer.read, _write)
    with ExitStack() as cleanup, suppress(EOFError, BrokenPipeError):
        _write(GREETING)
        while True:
            request = channel.receive()
            _answer(Context(channel, request["place"], cleanup), request)


def _write(data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(1, view) :]


def _answer(context: Context, request: dict[str, Any]) -> None:
    module = importlib.import_module("." + _HANDLERS[request["name"]], __package__)
    try:
        context.send(result=getattr(module, request["name"])(context, request["arguments"]))
    except (DflashctlError, OSError) as raised:
        error = raised if isinstance(raised, DflashctlError) else _explain(raised, context)
        message, hint = (redact(text, context.secrets) for text in (error.message, error.hint))
        context.send(error=kind_of(error), message=message, hint=hint)


def _explain(error: OSError, context: Context) -> HostError:
    path = error.filename or context.place["workspace"]
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostError(f"the disk is full at {path}", "free some space there, and try again")
    return HostError(
        f"cannot use {path} on the host: {error.strerror or error}",
        "check that path and its permissions, or change the setting that names it in hosts.yaml",
    )
