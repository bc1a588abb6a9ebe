"""Opening text as people save it: UTF-8, UTF-16 or UTF-32, any line ending, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from trainer.utils.errors import InputError

LONGEST_LINE = 2**24
"""In characters: over ten times the longest context of any target."""

_PACKED = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5/\xfd": "zstd",
    b"\xfd7zX": "xz",
    b"BZh9": "bzip2",
    b"ARRO": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
}
_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_PLAIN = "save it as plain UTF-8 text"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unzipped. Faults while it is read become errors that name it."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if peek(file).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is damaged text: {error}", _PLAIN) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}", "copy it again") from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}",
            f"check the path; a relative one starts from {Path.cwd()}",
        ) from error


def peek(file: Any) -> bytes:
    return bytes(file.peek(4)[:4])


def as_text(file: IO[bytes], path: Path) -> IO[str]:
    head = peek(file)
    if kind := _PACKED.get(head):
        raise InputError(f"{path} is in {kind} format", f"unpack or convert it, and {_PLAIN}")
    return io.TextIOWrapper(file, encoding=_encoding(head), errors="surrogateescape")


def _encoding(head: bytes) -> str:
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    # Both JSON and YAML open with an ASCII character, so a zero byte gives UTF-16 away.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(0), "utf-8-sig")


def require_decoded(text: str, path: Path, first_line: int) -> None:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise InputError(f"{path}:{line}: this line is not UTF-8 text", _PLAIN)


def lines(text: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
        require_decoded(line, path, number)
        if len(line) > LONGEST_LINE:
            raise too_long(f"{path}:{number}")
        # Files joined by `cat` carry a byte order mark at each seam.
        yield number, line.removeprefix("\ufeff").rstrip("\n")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: this entry is longer than {LONGEST_LINE:,} characters",
        "give each row a line of its own, and split a long text into several rows",
    )
