"""The agent's main loop: answer requests from stdin until it ends."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from .common.errors import DflashctlError, explained, kind_of
from .common.protocol import HANDSHAKE, Channel, write_all
from .common.text import redact
from .store.context import Context

# Each module's functions that answer the request of their name. A module loads when it is asked.
_HANDLERS = {
    "handlers.deploy": ("plan_deploy", "commit_deploy"),
    "handlers.releases": ("current_release", "releases", "rollback", "manifest", "contents"),
    "handlers.launch": ("launch_defaults", "past_run", "launch"),
    "handlers.stop": ("stop",),
    "handlers.status": ("status", "launch_status", "runs"),
    "handlers.diagnose": ("diagnose",),
    "handlers.stacks": ("stacks",),
    "handlers.watch": ("watch",),
    "handlers.top": ("overview", "curves"),
    "handlers.gpus": ("gpus",),
    "handlers.pull": ("list_outputs", "send_outputs"),
    "handlers.exec": ("execute",),
    "handlers.doctor": ("examine",),
    "handlers.setup": ("environment_state", "install_environment"),
    "handlers.rendezvous": ("offer_rendezvous", "reach_rendezvous", "close_rendezvous"),
}


def serve() -> None:
    # A launch finishes though its connection drops. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.chdir("/")
    channel = Channel(sys.stdin.buffer.read, partial(write_all, 1))
    with ExitStack() as cleanup, suppress(EOFError, BrokenPipeError):
        write_all(1, HANDSHAKE)
        request = channel.receive()
        context = Context(channel, request["place"], cleanup)
        if request["verbose"]:
            _trace_programs(context)
        while True:
            _answer(context, request)
            # The input of an `exec` may still be on its way when the command has ended.
            while not isinstance(request := channel.receive(), dict) or "name" not in request:
                pass


def _trace_programs(context: Context) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen":
            words = [redact(os.fsdecode(word), context.secrets) for word in arguments[1]]
            context.send(event="trace", data=words)

    sys.addaudithook(hook)


def _answer(context: Context, request: dict[str, Any]) -> None:
    [home] = (module for module, names in _HANDLERS.items() if request["name"] in names)
    module = importlib.import_module("." + home, __package__)
    try:
        context.send(result=getattr(module, request["name"])(context, request["arguments"]))
    except (DflashctlError, OSError) as raised:
        error = explained(raised, context.place["workspace"])
        message, hint = (redact(text, context.secrets) for text in (error.message, error.hint))
        context.send(error=kind_of(error), message=message, hint=hint)
