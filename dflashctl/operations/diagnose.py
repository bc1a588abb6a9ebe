"""`diagnose FILE`: read a log on this machine with the same analyzer as a live run."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import filetype

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.messages import Finding, Metrics, Progress
from dflashctl.agent.common.text import redact
from dflashctl.agent.logs import diagnosis
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.missing_progress import SAMPLE_LENGTH, missing_progress
from dflashctl.agent.logs.reader import CHUNK, pieces_of

if TYPE_CHECKING:
    from dflashctl.config.load import HostConfig

# Not every type that `filetype` knows: a log may well start with `BM` or `MZ`, or lie in a tar.
_NOT_LOGS = ("zip", "bz2", "xz", "zst", "png", "jpg", "pdf", "elf", "rtf")
# The last two stand for text with one-byte ASCII, which is always read as UTF-8, as a live log is.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_8", "latin_1"]


class FileDiagnosis(TypedDict):
    file: str
    lines: int
    progress: Progress
    metrics: Metrics
    findings: list[Finding]


def diagnose_file(path: Path, config: "HostConfig | None" = None) -> FileDiagnosis:
    """Diagnose a log, or stdin for `-`. `config` supplies the progress pattern and secrets."""
    secrets = config.secrets if config else []
    analyzer = LogAnalyzer(config.settings.progress_pattern if config else None, secrets)
    ending = ""
    try:
        for text in pieces_of(_as_utf8(path), secrets):
            analyzer.feed(text.replace("\xa0", " "))  # as pasted from a web page or a chat
            ending = "" if analyzer.tracker.headway else (ending + text)[-SAMPLE_LENGTH:]
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read {path}: {reason}",
            "name a log on this machine; for a run on the host, use --tag",
        ) from None
    found = diagnosis.diagnose(analyzer)
    return {
        "file": str(path),
        "lines": analyzer.lines,
        "progress": analyzer.tracker.progress,
        "metrics": analyzer.tracker.metrics,
        "findings": found or missing_progress(redact(ending, secrets)),
    }


def _as_utf8(path: Path) -> Iterator[bytes]:
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
        assert isinstance(raw, io.BufferedReader)
        file = gzip.GzipFile(fileobj=raw) if filetype.guess_extension(raw.peek()) == "gz" else raw
        head = file.read(CHUNK)
        if kind := filetype.match(head, [filetype.get_type(ext=name) for name in _NOT_LOGS]):
            message = f"{path} is not a log: its type is {kind.extension}"
            raise UsageError(message, "name a plain or gzipped text file")
        chunks: Iterator[bytes] = chain([head], iter(lambda: file.read(CHUNK), b""))
        # UTF-16 and UTF-32 put a NUL in each line end. Other text is never left to a guess.
        if b"\0" in head:
            from charset_normalizer import from_bytes

            # Colour codes, or a character that the cut splits, would mislead the guess.
            sample = re.sub(rb"[\x1b\xd8-\xdf]", b" ", head[: min(400, len(head)) // 4 * 4])
            found = from_bytes(sample, threshold=1, cp_isolation=_ENCODINGS).best()
            if found and found.encoding in _ENCODINGS[:-2]:
                chunks = map(str.encode, codecs.iterdecode(chunks, found.encoding, "replace"))
        yield from chunks
