"""`pull`: fetch files of a tag's folder. Each is verified, and an interrupted one resumes."""

import errno
import hashlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, NotFound, UsageError
from dflashctl.agent.common.requests import Missed, Output, Outputs, OutputsQuery, Wanted
from dflashctl.agent.common.text import count, some
from dflashctl.config.cache import JsonCache
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.project.pull_folder import PullFolder, default_folder

_TRIES = 3
_MAX_NAMED = 20
# These concern the whole local disk. Any other error concerns one file, and the pull goes on.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

# Called with a host's name, the bytes received so far, and the total bytes.
OnProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class PullOptions:
    tag: str | None
    paths: Sequence[str]
    log: bool
    to: Path | None


class Pulled(TypedDict):
    tag: str
    to: str
    fetched: list[str]
    skipped: list[str]
    kept: list[str]  # the new names of local files that a download would have replaced
    missed: list[Missed]
    bytes_received: int


class PullIncomplete(CheckFailed):
    """Some files could not be pulled. `pulled` is the result, which lists them under `missed`."""

    def __init__(self, pulled: Pulled) -> None:
        super().__init__(
            could_not("pull", pulled["missed"]),
            "the rest is here; --json lists each of these in full",
        )
        self.pulled = pulled


def could_not(verb: str, missed: Sequence[Missed]) -> str:
    lines = [f"{_shortened(one['path'])}: {one['reason']}" for one in missed[:_MAX_NAMED]]
    return "\n".join([f"could not {verb} {count(len(missed), 'path')}", *lines])


def pull(host: Host, options: PullOptions, on_progress: OnProgress) -> Pulled:
    outputs = list_outputs(host, options)
    require_matches(outputs["tag"], outputs["unmatched"])
    return complete(fetch(host, outputs, folder_for(host, options, outputs["tag"]), on_progress))


def complete(pulled: Pulled) -> Pulled:
    if pulled["missed"]:
        raise PullIncomplete(pulled)
    return pulled


def list_outputs(host: Host, options: PullOptions) -> Outputs:
    cleaned = [posixpath.normpath(path) for path in options.paths]
    if outside := [path for path in cleaned if path.partition("/")[0] in ("", "..")]:
        raise UsageError(
            f"{outside[0]} is not inside the tag's folder",
            "name it from there, such as out/metrics.jsonl; `links` brings other folders in",
        )
    query = OutputsQuery(tag=options.tag, paths=cleaned, log=options.log)
    return host.request(requests.LIST_OUTPUTS, query)


def require_matches(tag: str, unmatched: Sequence[str]) -> None:
    if unmatched:
        raise NotFound(
            f"the folder of {tag} has no {some(unmatched)}",
            f"see what it has: dflashctl exec --tag {tag} -- ls",
        )


def folder_for(host: Host, options: PullOptions, tag: str) -> Path:
    try:
        return options.to or default_folder(host.config.root, tag)
    except OSError as error:
        raise _unwritable(error, host.config.root) from None


def fetch(host: Host, outputs: Outputs, folder: Path, on_progress: OnProgress) -> Pulled:
    config, tag = host.config, outputs["tag"]
    missed = list(outputs["missed"])
    result = Pulled(
        tag=tag, to=str(folder), fetched=[], skipped=[], kept=[], missed=missed, bytes_received=0
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with JsonCache("pulled", str(folder.resolve())) as cache, ExitStack() as files:
            source = f"{config.place} {config.workspace} {tag}"
            target = PullFolder(folder, cache, source, outputs["generation"])
            _Receiver(host, target, files, on_progress, result).fetch(outputs["files"])
    except OSError as error:
        raise _unwritable(error, folder) from None
    except ConnectionLost as error:
        raise ConnectionLost(error.message, "pull again: it resumes where it stopped") from None
    result["skipped"].sort()
    return result


def _unwritable(error: OSError, folder: Path) -> CheckFailed:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "free some space there"
    elif isinstance(error, FileExistsError | NotADirectoryError):
        remedy = "a local file has the name of a folder on the host: move that file away,"
    elif error.errno == errno.ENAMETOOLONG:
        remedy = "give it a shorter path on the host,"
    else:
        remedy = "make that folder writable,"
    return CheckFailed(
        f"cannot write {_shortened(str(error.filename or folder))} on this machine: "
        f"{error.strerror}",
        f"{remedy} or name another folder with --to; the pull resumes where it stopped",
    )


def _shortened(path: str) -> str:
    return path if len(path) <= 300 else f"{path[:100]}...{path[-100:]}"


class _Receiver:
    # The state of the file that is arriving. `_file` is None if it cannot be written.
    _output: Output
    _file: IO[bytes] | None
    _digest: "hashlib._Hash"

    def __init__(
        self, host: Host, target: PullFolder, files: ExitStack, on_progress: OnProgress, out: Pulled
    ) -> None:
        self._host, self._target, self._files = host, target, files
        self._on_progress, self._result = on_progress, out
        self._done = self._total = 0
        self._torn: list[Output] = []

    def fetch(self, outputs: list[Output]) -> None:
        for _ in range(_TRIES):
            wanted, self._torn = [], []
            for output in outputs:
                with self._passing_over(output):
                    if one := self._target.wanted(output):
                        wanted.append(one)
                        self._total += output["size"]
                    else:
                        self._result["skipped"].append(output["path"])
            if wanted:
                self._request(wanted)
            outputs = self._torn
        reason = "it kept changing during the pull; pull again once the job has written it"
        self._result["missed"] += [{"path": output["path"], "reason": reason} for output in outputs]

    @contextmanager
    def _passing_over(self, output: Output) -> Iterator[None]:
        """Note a file that cannot be saved here as missed, so that the others still arrive."""
        try:
            yield
            return
        except CheckFailed as error:
            refusal = error
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise
            refusal = _unwritable(error, self._target.folder)
        reason = f"{refusal.message}; {refusal.hint}"
        self._result["missed"].append({"path": output["path"], "reason": reason})

    def _request(self, wanted: list[Wanted]) -> None:
        self._host.request(
            requests.SEND_OUTPUTS,
            wanted,
            requests.FILE_BEGINS.to(lambda data: self._begin(*data)),
            requests.BYTES.to(self._write),
            requests.FILE_ENDS.to(self._finish),
            requests.FILE_UNCHANGED.to(self._skip),
            requests.FILE_UNREADABLE.to(self._result["missed"].append),
            requests.FILE_GONE.to(lambda path: self._host.notice(f"{path} is gone from the host")),
        )

    def _begin(self, output: Output, offset: int) -> None:
        self._files.close()
        self._output, self._file = output, None
        with self._passing_over(output):
            self._file, self._digest = self._target.open(output, offset)
            self._files.enter_context(self._file)
        self._advance(offset)

    def _write(self, data: bytes) -> None:
        if self._file:
            self._file.write(data)
            self._digest.update(data)
        self._result["bytes_received"] += len(data)
        self._advance(len(data))

    def _skip(self, output: Output) -> None:
        self._target.note(output)
        with suppress(OSError):
            self._target.discard(output)
        self._result["skipped"].append(output["path"])
        self._advance(output["size"])

    def _finish(self, sha256: str) -> None:
        self._files.close()
        output = self._output
        if not self._file:
            return
        with self._passing_over(output):
            if self._digest.hexdigest() != sha256:
                self._target.discard(output)
                self._torn.append(output)
                return
            if kept := self._target.place(output):
                self._host.notice(f"{output['path']} here {kept[1]}: kept as {kept[0]}")
                self._result["kept"].append(str(kept[0]))
            self._result["fetched"].append(output["path"])

    def _advance(self, size: int) -> None:
        self._done += size
        self._on_progress(self._host.config.name, self._done, max(self._done, self._total))
