"""`diagnose`: of a run on its host, or of a file on this machine by the same reader."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypedDict

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.messages import Finding, Progress
from dflashctl.agent.logs import diagnosis
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.reader import CHUNK, pieces_of
from dflashctl.config.text_file import wide_encoding

if TYPE_CHECKING:
    from dflashctl.config.load import HostConfig

_GZIP = b"\x1f\x8b"
_PACKED = {
    b"PK\x03\x04": "a zip archive, as a torch checkpoint is",
    b"BZh9": "packed with bzip2",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
    b"\x7fELF": "a program",
    b"{\\rtf": "rich text",
}


class FileDiagnosis(TypedDict):
    file: str
    lines: int
    progress: Progress
    findings: list[Finding]


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def diagnose_file(path: Path, config: "HostConfig | None" = None) -> FileDiagnosis:
    """`-` is stdin. A host's settings, if there are any, give the pattern and the secrets."""
    analyzer = LogAnalyzer()
    if config:
        analyzer = LogAnalyzer(config.settings.progress_pattern, config.secrets)
    try:
        for text in pieces_of(_as_utf8(path)):
            analyzer.feed(text.replace("\xa0", " "))  # as pasted from a web page or a chat
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read {path}: {reason}",
            "name a log on this machine; for a run on the host, use --tag",
        ) from None
    return {
        "file": str(path),
        "lines": analyzer.lines,
        "progress": analyzer.tracker.progress,
        "findings": diagnosis.diagnose(analyzer),
    }


def _as_utf8(path: Path) -> Iterator[bytes]:
    with ExitStack() as stack:
        raw = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        assert isinstance(raw, io.BufferedReader)
        file: _Readable = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        head = file.read(CHUNK)
        chunks: Iterator[bytes] = chain([head], iter(lambda: file.read(CHUNK), b""))
        if encoding := wide_encoding(head):
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
        elif kind := next(
            (kind for start, kind in _PACKED.items() if head.startswith(start)), None
        ):
            raise UsageError(
                f"{path} is {kind}, and not a log", "name a plain or gzipped text file"
            )
        yield from chunks
