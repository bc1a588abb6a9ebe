"""Checks of a shell script: its line ends, and what `bash -n` says."""

import codecs
import json
import re
import shutil
import subprocess
import sys
from functools import cache

from dflashctl.project.checks.faults import Fault, fault, line_at

_SHEBANG = re.compile(rb"#! ?\S*(?:/env +(?:-S +)?|/)(?:ba|da)?sh\b")
# After one of these, what bash cannot parse may be a payload, another language, or a template.
_MAY_NOT_BE_BASH = re.compile(rb"^(?:exit|exec [^0-9<>&]|alias )|\{[{%]|@[A-Z_]+@", re.MULTILINE)
_TIMEOUT = 10


def is_shell(path: str, head: bytes) -> bool:
    head = head.removeprefix(codecs.BOM_UTF8)
    if head.startswith(b"#!"):
        return bool(_SHEBANG.match(head))
    return path.lower().endswith((".sh", ".bash"))


def check_shell(path: str, source: bytes) -> Fault | None:
    if json.detect_encoding(source) in ("utf-16", "utf-32"):
        return fault("shell-syntax", path, "it is saved as UTF-16: save it as UTF-8", certain=True)
    if b"\r\n" in source and b"\0" not in source:
        message = "its lines end in CRLF, which bash reads as part of each line: save it with LF"
        throughout = source.count(b"\r\n") == source.count(b"\n")
        line = line_at(source, source.index(b"\r\n"))
        return fault("crlf", path, message, source, line, certain=throughout)
    if found := _bash_n(path, source):
        return found
    if source.startswith(codecs.BOM_UTF8):
        message = "it starts with a BOM, which breaks its first line: save it without one"
        return fault("shell-syntax", path, message, source)
    return None


def _bash_n(path: str, source: bytes) -> Fault | None:
    # On Windows, `bash` may be a launcher for WSL.
    if sys.platform == "win32" or not shutil.which("bash"):
        return None
    done = _bash("-O", "extglob", "-n", source=source)
    detail = re.search(r"line (\d+): (?!warning)(.*)", done.stderr.decode(errors="replace"))
    if done.returncode == 0 or not detail:
        return None
    line = int(detail[1])
    before = b"\n".join(source.split(b"\n")[:line])
    # For an error at the end of the file, ignore a final `exit`: a `fi` is simply missing.
    if "end of file" in detail[2] or "EOF" in detail[2]:
        before = re.sub(rb"\nexit[^\n]*\s*$", b"", before)
    certain = _is_recent() and not _MAY_NOT_BE_BASH.search(before)
    return fault("shell-syntax", path, f"bash -n: {detail[2]}", source, line, certain=certain)


@cache
def _is_recent() -> bool:
    """Whether the local bash is 4 or later. macOS has 3, which refuses some valid scripts."""
    return _bash("-c", "((BASH_VERSINFO[0] >= 4))").returncode == 0


def _bash(*arguments: str, source: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    argv = [shutil.which("bash") or "bash", *arguments]
    try:
        return subprocess.run(argv, input=source, capture_output=True, env={}, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(argv, 1, b"", b"")
