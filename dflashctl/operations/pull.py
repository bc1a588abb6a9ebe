"""`pull`: fetch files of a tag's folder. Each is verified, and an interrupted one resumes."""

import hashlib
import posixpath
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, NotFound, UsageError
from dflashctl.agent.common.requests import Output, Outputs, OutputsQuery, Wanted
from dflashctl.agent.common.text import some
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.project.cache import JsonCache
from dflashctl.project.pull_folder import PullFolder, default_folder

_TRIES = 3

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
    bytes_received: int


def pull(host: Host, options: PullOptions, on_progress: OnProgress) -> Pulled:
    outputs = list_outputs(host, options)
    require_matches(outputs["tag"], outputs["unmatched"])
    return fetch(host, outputs, folder_for(host, options, outputs["tag"]), on_progress)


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
    result = Pulled(tag=tag, to=str(folder), fetched=[], skipped=[], kept=[], bytes_received=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with JsonCache("pulled", str(folder.resolve())) as cache, ExitStack() as files:
            source = f"{config.place} {config.workspace} {tag}"
            target = PullFolder(folder, cache, source)
            _Receiver(host, target, files, on_progress, result).fetch(outputs["files"])
    except OSError as error:
        raise _unwritable(error, folder) from None
    except ConnectionLost as error:
        raise ConnectionLost(error.message, "pull again: it resumes where it stopped") from None
    result["skipped"].sort()
    return result


def _unwritable(error: OSError, folder: Path) -> CheckFailed:
    remedy = "free some space there"
    if isinstance(error, FileExistsError | NotADirectoryError):
        remedy = "a local file has the name of a folder on the host: move that file away,"
    return CheckFailed(
        f"cannot write {error.filename or folder} on this machine: {error.strerror}",
        f"{remedy} or name another folder with --to; the pull resumes where it stopped",
    )


class _Receiver:
    # The state of the file that is arriving.
    _output: Output
    _file: IO[bytes]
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
            asked = [(output, self._target.wanted(output)) for output in outputs]
            self._result["skipped"] += [output["path"] for output, wanted in asked if not wanted]
            self._total += sum(output["size"] for output, wanted in asked if wanted)
            self._torn = []
            if wanted_files := [wanted for _, wanted in asked if wanted]:
                self._request(wanted_files)
            if not (outputs := self._torn):
                return
        raise CheckFailed(
            f"{some([output['path'] for output in outputs])} kept changing during the pull",
            "the rest is here; pull again once the job has finished writing",
        )

    def _request(self, wanted: list[Wanted]) -> None:
        self._host.request(
            requests.SEND_OUTPUTS,
            wanted,
            requests.FILE_BEGINS.to(lambda data: self._begin(*data)),
            requests.BYTES.to(self._write),
            requests.FILE_ENDS.to(self._finish),
            requests.FILE_UNCHANGED.to(self._skip),
            requests.FILE_GONE.to(lambda path: self._host.notice(f"{path} is gone from the host")),
        )

    def _begin(self, output: Output, offset: int) -> None:
        self._output = output
        self._file, self._digest = self._target.open(output, offset)
        self._files.enter_context(self._file)
        self._advance(offset)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
        self._result["bytes_received"] += len(data)
        self._advance(len(data))

    def _skip(self, output: Output) -> None:
        self._target.note(output)
        self._target.discard(output)
        self._result["skipped"].append(output["path"])
        self._advance(output["size"])

    def _finish(self, sha256: str) -> None:
        self._files.close()
        output = self._output
        if self._digest.hexdigest() != sha256:
            self._target.discard(output)
            self._torn.append(output)
            return
        if kept := self._target.place(output):
            self._host.notice(f"{output['path']} here was not as a pull left it: kept as {kept}")
            self._result["kept"].append(str(kept))
        self._result["fetched"].append(output["path"])

    def _advance(self, size: int) -> None:
        self._done += size
        self._on_progress(self._host.config.name, self._done, max(self._done, self._total))
