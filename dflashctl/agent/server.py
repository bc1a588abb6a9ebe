"""The agent's main loop: answer requests from stdin until it ends."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from .common.errors import DflashctlError, encode_error, explained
from .common.protocol import HANDSHAKE, HEARTBEAT_SECONDS, Channel, write_all
from .common.requests import PROGRAM_STARTED
from .store.context import HANDLERS, Context
from .system.id_map import with_unmapped_owner


def serve() -> None:
    # Let a launch finish if the connection drops. Unlike SIG_IGN, a handler is not inherited.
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
            context.emit(PROGRAM_STARTED, list(map(os.fsdecode, arguments[1])))

    sys.addaudithook(hook)


def _answer(context: Context, request: dict[str, Any]) -> None:
    context.mask_replies(request["masking"])
    answered = threading.Event()
    with suppress(RuntimeError):  # `stop` has to work where no more threads can start
        threading.Thread(target=_send_heartbeats, args=(context, answered), daemon=True).start()
    importlib.import_module(f".handlers.{request['module']}", __package__)  # load on demand
    try:
        context.send(result=HANDLERS[request["name"]](context, request["argument"]))
    except (DflashctlError, OSError) as error:
        cause = with_unmapped_owner(error) or explained(error, context.place["workspace"])
        context.send(error=encode_error(cause))
    finally:
        answered.set()


def _send_heartbeats(context: Context, answered: threading.Event) -> None:
    """Let the CLI tell a request that takes long from a container that is frozen."""
    with suppress(OSError):
        while not answered.wait(HEARTBEAT_SECONDS):
            context.channel.send({"event": "heartbeat"})
