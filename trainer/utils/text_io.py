"""Reading text in UTF-8, UTF-16 or UTF-32, with any line ending, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, Protocol

from trainer.utils.errors import InputError

LONGEST_LINE = 2**24
"""In characters: over ten times the longest context of any target."""

_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_LFS_POINTER = b"version https://git-lfs"
_ADVICE = "save it as UTF-8; unpack or convert a zip, zstd, xz, bzip2 or Arrow file first"


class Source(Protocol):
    """A path, or a file elsewhere that opens like one. Messages name it by its `str`."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


@contextmanager
def open_bytes(path: Source) -> Iterator[IO[bytes]]:
    """Open a file, decompressing gzip. A read error becomes an InputError that names the file."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if peek(file).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is damaged text: {error}", _ADVICE) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}", "copy it again") from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}",
            f"check the path; a relative one starts from {Path.cwd()}",
        ) from error


def peek(file: Any, length: int = 4) -> bytes:
    return bytes(file.peek(length)[:length])


def as_text(file: IO[bytes], path: Source) -> IO[str]:
    """Decode a JSON or YAML file. Invalid bytes are kept, for `require_decoded` to locate."""
    if peek(file, len(_LFS_POINTER)) == _LFS_POINTER:
        raise InputError(f"{path} is a Git LFS pointer", "fetch its content with: git lfs pull")
    return io.TextIOWrapper(file, json.detect_encoding(peek(file)), errors="surrogateescape")


def require_decoded(text: str, path: Source, first_line: int) -> None:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise InputError(f"{path}:{line}: this line is not UTF-8 text", _ADVICE)


def lines(text: IO[str], path: Source) -> Iterator[tuple[int, str]]:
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
