"""The host's half of `push`: say what the destination has, and receive what it lacks."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from ..common import requests
from ..common.hashing import chunks_of
from ..common.requests import PushPlace, PushStart, PushSurvey
from ..common.text import size
from ..store.context import Context, handles
from ..store.destination import Arrived, Destination
from ..system.locks import locked
from ..system.paths import host_path, require_writable

_SYNC_INTERVAL = 0.25
# sshd can take a quarter of an hour to notice a dead peer, and the next push waits for our lock.
_IDLE_TIMEOUT = 60


@handles(requests.BEGIN_PUSH)
def begin_push(context: Context, asked: PushPlace) -> PushPlace:
    workspace, place = context.workspace, context.place
    workspace.create(place)
    destination = Destination(workspace, host_path(asked["to"], place, workspace.root))
    folder = destination.folder
    require_writable(folder, "--to")
    folder.mkdir(parents=True, exist_ok=True)
    waiting = f"waiting for another push into {folder} to end"
    context.hold("push").enter_context(locked(folder, lambda: context.notice(waiting)))
    context.kept["destination"], context.kept["digests"] = destination, {}
    links = {name: os.path.realpath(host_path(to, place)) for name, to in asked["links"].items()}
    return {"to": str(folder), "links": links}


@handles(requests.SURVEY_PUSH)
def survey_push(context: Context, paths: list[str]) -> PushSurvey:
    destination: Destination = context.kept["destination"]
    return destination.survey(paths)


@handles(requests.HASH_PUSHED)
def hash_pushed(context: Context, files: list[tuple[str, bool]]) -> list[str]:
    destination: Destination = context.kept["destination"]
    hashes = []
    for path, is_partial in files:
        digest = hashlib.sha256()
        with open(
            destination.partial(path) if is_partial else destination.folder / path, "rb"
        ) as f:
            for chunk in chunks_of(f.read, sys.maxsize):
                context.pause(0)
                digest.update(chunk)
        if is_partial:
            context.kept["digests"][path] = digest
        hashes.append(digest.hexdigest())
    return hashes


@handles(requests.RECEIVE_FILES)
def receive_files(context: Context, start: PushStart) -> None:
    destination: Destination = context.kept["destination"]
    destination.prepare(start["folders"], start["files"], start["size"])
    context.emit(requests.READY_FOR_FILES, None)
    with closing(_Placer(context, destination, start["force"])) as placer, ExitStack() as opened:
        current = None
        for path, offset, data, mode, modified, sha256 in _pieces(context):
            placer.check()
            if path != current:
                opened.close()
                current, partial = path, destination.partial(path)
                digest = context.kept["digests"].pop(path) if offset else hashlib.sha256()
                flags = os.O_APPEND if offset else os.O_CREAT | os.O_TRUNC
                descriptor = os.open(partial, os.O_WRONLY | os.O_NOFOLLOW | flags, mode)
                opened.callback(os.close, descriptor)
            digest.update(data)
            _write(descriptor, data, destination.folder)
            if sha256:
                os.utime(descriptor, ns=(modified, modified))
                opened.close()
                if digest.hexdigest() == sha256:
                    placer.arrived.append(Arrived(path, partial, sha256))
                else:
                    os.unlink(partial)


@handles(requests.END_PUSH)
def end_push(context: Context, _: None) -> None:
    destination: Destination = context.kept["destination"]
    try:
        if left := destination.tidy():
            context.notice(
                f"{destination.staging} holds {size(left)} of unfinished files: "
                "push them again to resume, or remove that folder"
            )
    finally:
        context.hold("push")


def _pieces(context: Context) -> Iterator[tuple[str, int, memoryview, int, int, str | None]]:
    signal.signal(signal.SIGALRM, _give_up)
    while True:
        signal.alarm(_IDLE_TIMEOUT)
        frame = context.channel.receive()
        signal.alarm(0)
        if not frame:
            return
        at = frame.index(b"\n") + 1
        for path, offset, length, mode, modified, sha256 in json.loads(frame[:at]):
            yield path, offset, memoryview(frame)[at : at + length], mode, modified, sha256
            at += length


def _give_up(*_: object) -> None:
    raise EOFError


def _write(descriptor: int, data: memoryview, folder: Path) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError as error:
        error.filename = str(folder)
        raise


class _Placer:
    """A thread that syncs the files that have arrived and renames them, while more arrive."""

    def __init__(self, context: Context, destination: Destination, force: bool) -> None:
        self._context, self._destination, self._force = context, destination, force
        self.arrived: deque[Arrived] = deque()
        self._error: OSError | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.check()
        self._place()
        self._destination.sync()

    def _run(self) -> None:
        try:
            while not self._closed.wait(_SYNC_INTERVAL):
                self._place()
        except OSError as error:
            self._error = error

    def _place(self) -> None:
        files = [self.arrived.popleft() for _ in range(len(self.arrived))]
        self._destination.sync()  # or a power cut could leave a name without its content
        if files:
            self._context.emit(requests.FILES_PLACED, self._destination.place(files, self._force))
