"""Text helpers that both ends share: control codes, secrets, counts, durations and sizes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from .secrets import KNOWN, MASK, spans

_ESCAPE = (
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and the clipboard
    r"|[ -/]*[0-~])"
)
_CONTROLS = re.compile(_ESCAPE + r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_ESCAPE_BYTES = re.compile(_ESCAPE.encode())
_CONTROL_BYTES = bytes(code for code in range(128) if _CONTROLS.match(chr(code)))


def strip_controls(text: str) -> str:
    """Remove escape sequences and control characters, except tabs and line ends."""
    return _CONTROLS.sub("", text)


def clean_bytes(data: bytes) -> str:
    """Decode bytes and remove control codes. This is many times faster than `strip_controls`."""
    if b"\x1b" in data:
        data = _ESCAPE_BYTES.sub(b"", data)
    data = data.translate(None, _CONTROL_BYTES)
    text = data.decode(errors="replace")
    # In UTF-8, each of the controls above 127 begins with this byte.
    return strip_controls(text) if b"\xc2" in data else text


def redact(text: str, secrets: Sequence[str] = KNOWN, mask: str = MASK) -> str:
    """Replace each secret with `***`. Do this before the text is cut, split or reworded."""
    pieces: list[str] = []
    done = 0
    for start, end in spans(text, secrets) if secrets else ():
        if start > done or not pieces:
            pieces += [text[done:start], mask]
        done = max(done, end)
    return "".join([*pieces, text[done:]]) if pieces else text


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def some(names: Sequence[str], limit: int = 5) -> str:
    """Join the first few names and count the rest, as in `a, b, c and 4 more`."""
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def shell_words(words: Sequence[str]) -> str:
    """Return the words on one line, quoted so that bash reads them as they are."""

    def quote(word: str) -> str:
        if word.isprintable():
            return word if re.fullmatch(r"(?:[\w@%+=:,./-]|\*\*\*)+", word) else shlex.quote(word)
        data = word.encode(errors="surrogateescape")
        return "$'" + repr(data + b'"')[2:-2] + "'"  # with both quotes, repr escapes the single one

    return " ".join(map(quote, words))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if minutes else f"{seconds}s"


def size(number: float) -> str:
    for unit in ("B", "kB", "MB"):
        if number < 1000:
            return f"{number:.{0 if unit == 'B' else 1}f} {unit}"
        number /= 1000
    return f"{number:.1f} GB"
