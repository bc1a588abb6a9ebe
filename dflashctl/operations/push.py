"""`push`: send files to a host's folder. Each is verified, and an interrupted one resumes."""

import os
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.manifest import parents
from dflashctl.agent.common.requests import Missed, Placed, PushPlace, PushStart
from dflashctl.agent.common.text import count, some
from dflashctl.config.cache import JsonCache
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.background import Background
from dflashctl.operations.pull import OnProgress, could_not
from dflashctl.project.push_files import LocalFile, Sources, Start, frames, list_sources

_TRIES = 3
_BATCH = 10_000
_MAX_LINKS = 5


@dataclass(frozen=True)
class PushOptions:
    paths: Sequence[str]
    to: str
    force: bool


class Pushed(TypedDict):
    to: str
    sent: list[str]
    skipped: list[str]
    replaced: list[str]  # those of `sent` that took the place of a different file
    missed: list[Missed]
    bytes_sent: int
    linked: list[str]  # the paths by which a job reaches what was pushed, from its own folder
    links_to_add: dict[str, str]  # the entries of `links` that would let it reach the rest


class PushIncomplete(CheckFailed):
    """Some files could not be pushed. `pushed` is the result, which lists them under `missed`."""

    def __init__(self, pushed: Pushed) -> None:
        hint = "the rest is on the host; --json lists each of these in full"
        super().__init__(could_not("push", pushed["missed"]), hint)
        self.pushed = pushed


def push(host: Host, options: PushOptions, on_progress: OnProgress) -> Pushed:
    return complete(send(host, find_sources(options, host.notice), options, on_progress))


def complete(pushed: Pushed) -> Pushed:
    if pushed["missed"]:
        raise PushIncomplete(pushed)
    return pushed


def find_sources(options: PushOptions, notice: Callable[[str], None]) -> Sources:
    if not options.to:
        raise UsageError("--to is empty", "name a folder on the host, or leave it out")
    sources = list_sources(options.paths)
    if sources.left_out:
        notice(f"left out {some(sources.left_out)}: no plain file; name a link to enter it")
    return sources


def send(host: Host, sources: Sources, options: PushOptions, on_progress: OnProgress) -> Pushed:
    try:
        with _destination(host, options.to) as place, ExitStack() as caches:
            sender = _Sender(host, sources, place["to"], options.force, on_progress, caches)
            sender.send()
    except ConnectionLost as error:
        raise ConnectionLost(error.message, "push again: it resumes where it stopped") from None
    result = sender.result
    result["linked"], result["links_to_add"] = _links(place, sources.tops, host.config.root)
    return result


@contextmanager
def _destination(host: Host, to: str) -> Iterator[PushPlace]:
    """Hold the destination's lock. A client's connection may outlast the push, but not the lock."""
    place = host.request(requests.BEGIN_PUSH, PushPlace(to=to, links=host.config.settings.links))
    try:
        yield place
    except BaseException:
        host.disconnect()
        raise
    host.request(requests.END_PUSH, None)


def _links(place: PushPlace, tops: dict[str, str], root: Path) -> tuple[list[str], dict[str, str]]:
    """Return where `links` shows these paths to a job, and the entries that it lacks for that."""
    linked, lacking = [], {}
    for name, local in tops.items():
        target = PurePosixPath(place["to"], name)
        found = [
            str(link / target.relative_to(to))
            for link, to in place["links"].items()
            if target.is_relative_to(to)
        ]
        linked += found[:1]
        if not found:
            # At its path in the project, a script finds it on the host as it does here.
            here = Path(os.path.abspath(local))
            lacking[here.relative_to(root).as_posix() if root in here.parents else name] = target
    if len(lacking) > _MAX_LINKS:
        lacking = {PurePosixPath(place["to"]).name: PurePosixPath(place["to"])}
    return linked, {_free_name(name, place["links"]): str(to) for name, to in lacking.items()}


def _free_name(name: str, links: Collection[str]) -> str:
    """Return this name for a new link, unless it would be, hold or lie in one that exists."""
    clashes = any(link in (name, *parents(name)) or name in parents(link) for link in links)
    return f"pushed/{name}" if clashes else name


def _key(file: LocalFile) -> str:
    """Return a file's short name in the cache. Two files that share one are only hashed again."""
    return f"{zlib.crc32(os.fsencode(file.path)):x}"


class _Sender:
    def __init__(
        self,
        host: Host,
        sources: Sources,
        to: str,
        force: bool,
        on_progress: OnProgress,
        cleanup: ExitStack,
    ) -> None:
        self._host, self._sources, self._force, self._cleanup = host, sources, force, cleanup
        self._on_progress = partial(on_progress, host.config.name)
        self._caches: dict[str, JsonCache] = {}
        self._different: set[str] = set()
        self._starts: dict[str, Start] = {}
        self._done = self._total = 0
        self._stopped = threading.Event()
        self.result = Pushed(
            to=to,
            sent=[],
            skipped=[],
            replaced=[],
            missed=list(sources.missed),
            bytes_sent=0,
            linked=[],
            links_to_add={},
        )

    def send(self) -> None:
        files, folders = self._sources.files, self._sources.folders
        for _ in range(_TRIES):
            self._done, self._total = 0, sum(file.size for file in files)
            self._starts = {}
            wanted: dict[str, LocalFile] = {}
            for at in range(0, len(files) or 1, _BATCH):
                lacking = self._lacking([] if at else folders, files[at : at + _BATCH])
                wanted |= {file.path: file for file in lacking}
            if self._different and not self._force:
                raise CheckFailed(
                    f"{self.result['to']} has {count(len(self._different), 'file')} with the same "
                    f"name and other content: {some(sorted(self._different))}",
                    "add --force to replace what is there, or name another folder with --to",
                )
            if wanted or folders:
                self._transfer(folders, wanted)
            changed = replace(self._sources, files=[], folders=[], missed=self.result["missed"])
            for path in wanted:
                changed.add(path)
            self.result["missed"] += [
                {"path": path, "reason": "it is no longer a plain file"}
                for path in wanted
                if path in changed.folders or path in changed.left_out
            ]
            files, folders = changed.files, []
            if not files:
                return
        reason = "it kept changing during the push; push again once it is written"
        self.result["missed"] += [{"path": file.path, "reason": reason} for file in files]

    def _survey(self, paths: list[str]) -> requests.PushSurvey:
        found = self._host.request(requests.SURVEY_PUSH, paths)
        if blocked := [Missed(path=path, reason=why) for path, why in found["obstacles"].items()]:
            raise CheckFailed(
                could_not("push", blocked),
                f"move what is in the way out of {self.result['to']}, or name another folder with "
                "--to; to write through a link or into a mount, name that with --to",
            )
        return found

    def _lacking(self, folders: list[str], files: list[LocalFile]) -> list[LocalFile]:
        """Return the files that the host lacks. Hash only those that no earlier push has seen."""
        found = self._survey([f"{name}/" for name in folders] + [file.path for file in files])
        there, partials = found["files"], found["partials"]
        same, unsure = set(), []
        for file in files:
            size, stamp = there.get(file.path, (None, 0))
            if size == file.size and self._recall(file) == hash((file.stamp, stamp)):
                same.add(file.path)
                self._advance(file.size)
            elif size == file.size:
                unsure.append(file)
        for file, _ in self._matching(unsure, {}):
            same.add(file.path)
            self._remember(file, there[file.path][1])
        lacking = [file for file in files if file.path not in same]
        self.result["skipped"] += [file.path for file in files if file.path in same]
        self._different |= {file.path for file in lacking if file.path in there}
        begun = [file for file in lacking if 0 < partials.get(file.path, 0) <= file.size]
        self._starts |= {file.path: start for file, start in self._matching(begun, partials)}
        return lacking

    def _matching(
        self, files: list[LocalFile], partials: dict[str, int]
    ) -> list[tuple[LocalFile, Start]]:
        """Return the files that equal the host's, or that start with these partial files."""

        def hash_here() -> dict[str, Start]:
            starts = {}
            for file in files:
                with suppress(OSError):  # reading it again to send it reports the error
                    size = partials.get(file.path, file.size)
                    starts[file.path] = self._sources.hash_start(file.path, size, self._advance)
            return starts

        if not files:
            return []
        here, before = Background(hash_here), self._done
        asked = [(file.path, file.path in partials) for file in files]
        try:
            hashes = self._host.request(requests.HASH_PUSHED, asked)
            starts = here.result()
        except BaseException:
            self._stopped.set()
            raise
        matching = [
            (file, start)
            for file, theirs in zip(files, hashes, strict=True)
            if (start := starts.get(file.path)) and start.digest.hexdigest() == theirs
        ]
        self._done = before + sum(start.size for _, start in matching)
        return matching

    def _transfer(self, folders: list[str], wanted: dict[str, LocalFile]) -> None:
        """Send these files, and leave in `wanted` those that changed or arrived damaged."""
        files, streams = list(wanted.values()), []
        missed: list[Missed] = []

        def stream() -> None:
            try:
                for frame, size in frames(self._sources, files, self._starts, missed):
                    self._host.send(frame)
                    self.result["bytes_sent"] += size
                    self._advance(size)
            finally:
                self._host.send(b"")

        def note(placed: Placed) -> None:
            missed.extend(placed["missed"])
            for path, stamp in placed["stamps"].items():
                self._remember(file := wanted.pop(path), stamp)
                self.result["sent"].append(file.path)
                self.result["replaced"] += [path] if path in self._different else []

        size = sum(file.size for file in files) - sum(one.size for one in self._starts.values())
        try:
            self._host.request(
                requests.RECEIVE_FILES,
                PushStart(folders=folders, files=len(files), size=size, force=self._force),
                requests.READY_FOR_FILES.to(lambda _: streams.append(Background(stream))),
                requests.FILES_PLACED.to(note),
            )
        except BaseException:
            self._stopped.set()
            raise
        finally:
            for thread in streams:
                with suppress(_Stopped):
                    thread.result()
        self.result["missed"] += missed
        for one in missed:
            del wanted[one["path"]]

    def _cache(self, file: LocalFile) -> JsonCache:
        """Each folder has a cache of its own, so that a small push never loads a large one's."""
        top, slash, _ = file.path.partition("/")
        if (folder := top if slash else "") not in self._caches:
            cache = JsonCache("pushed", self._host.config.place, self.result["to"], folder)
            self._caches[folder] = self._cleanup.enter_context(cache)
        return self._caches[folder]

    def _recall(self, file: LocalFile) -> object:
        return self._cache(file).known.get(_key(file))

    def _remember(self, file: LocalFile, stamp_there: int) -> None:
        if file.settled:
            self._cache(file).note(_key(file), hash((file.stamp, stamp_there)))

    def _advance(self, size: int) -> None:
        if self._stopped.is_set():
            raise _Stopped
        self._done += size
        self._on_progress(self._done, self._total)


class _Stopped(Exception):
    """Ends a thread that reads files, once its request has failed."""
