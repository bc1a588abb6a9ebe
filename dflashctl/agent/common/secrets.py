"""Find secrets in text, as they are or escaped by JSON, a repr, a shell or a URL, to any depth.

Letters and digits are the same in all of those. So a secret's pattern keeps them, and lists the
spellings of each other character. It is compiled only once a text holds the secret's longest word.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

# The secrets of this process, if it is an agent, a supervisor or a queue worker. Each serves one
# user's project. The laptop serves several hosts, and passes their secrets as arguments.
KNOWN: list[str] = []

MASK = "***"
# Masking a value such as "1" or "0,1" would garble a log and hide nothing.
_MIN_LENGTH = 6
# A longer secret is searched for in parts, so that patterns and the reach of a cut stay small.
_MAX_LENGTH = 128
# No part is longer than this in any usual escaping.
REACH = 64 * _MAX_LENGTH

_PERCENT = "%(?:25)*"
# Escaping adds and multiplies backslashes and quotes, so any short run of them counts as any other.
_QUOTING = rf"(?:[\\'\"]|{_PERCENT}(?:5[Cc]|2[27])|u002[27])"
_MAX_QUOTING = 32
_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", " ": rf"\+|{_PERCENT}2[Bb]"}
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # a log is read without these
_TOKEN = re.compile(r"[\\'\"]+|.", re.DOTALL)
_CUT = r"(?:[\\'\"%][\\'\"%\w]{0,48}|\ufffd)?\Z"  # an end, even within a character


def learn(secrets: Iterable[str]) -> None:
    """Mask these values too, in all that this process sends, stores or prints from now on."""
    KNOWN[:] = dict.fromkeys([*KNOWN, *secrets])


def spans(text: str, secrets: Sequence[str] = KNOWN) -> list[tuple[int, int]]:
    """Return where each secret starts and ends, in order. The spans may overlap."""
    found = []
    for part in _parts(tuple(secrets)):
        match = part.word in text and part.whole.search(text)
        while match:
            found.append(match.span())
            match = part.whole.search(text, match.start() + 1)
    return sorted(found)


def mask_half(text: str, secrets: Sequence[str] = KNOWN) -> str:
    """Mask the first part of a secret at the end of a text that was cut, or is unfinished."""
    if not text:
        return text
    begin = max(0, len(text) - REACH)
    parts = [part for part in _parts(tuple(secrets)) if part.head.search(text, begin)]
    starts = [found.start() for part in parts if (found := part.half.search(text, begin))]
    if not starts:
        return text
    start = min(starts)
    for first, end in reversed(spans(text, secrets)):  # leave no half of another secret
        start = first if first < start < end else start
    return text[:start] + MASK


class _Part:
    def __init__(self, text: str) -> None:
        self._text = text
        self.word = max(re.findall("[A-Za-z0-9]*", text), key=len)

    @cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile("".join(_tokens(self._text)))

    @cached_property
    def head(self) -> re.Pattern[str]:
        return re.compile("".join(_tokens(self._text[:_MIN_LENGTH])))

    @cached_property
    def half(self) -> re.Pattern[str]:
        known = len(_TOKEN.findall(self._text[:_MIN_LENGTH]))
        tokens = list(_tokens(self._text))
        rest = [f"(?:{token}|{_CUT})" for token in tokens[known:]]
        return re.compile("".join([*tokens[:known], *rest, r"\Z"]))


@lru_cache(maxsize=16)
def _parts(secrets: tuple[str, ...]) -> list[_Part]:
    """Logs are read by line, so each line of a secret counts alone. Escaped, it is one line."""
    parts = set()
    for line in {line for secret in secrets for line in [secret, *re.split("[\r\n]", secret)]}:
        text = line.strip()
        number = len(text) // _MAX_LENGTH + 1
        cuts = [len(text) * index // number for index in range(number + 1)]
        parts |= {text[start:end].strip() for start, end in zip(cuts, cuts[1:])}
    return [_Part(part) for part in parts if len(_CONTROL.sub("", part)) >= _MIN_LENGTH]


def _tokens(text: str) -> Iterator[str]:
    """Yield a pattern for each character, or for each run of backslashes and quotes."""
    escape = ""  # none at the start, where it would slow the search and take an opening quote
    for index, token in enumerate(_TOKEN.findall(text)):
        if token[0] in "\\'\"":
            most = len(token) * (_MAX_QUOTING if index else 1)
            yield f"{_QUOTING}{{{len(token)},{most}}}"
            escape = ""
            continue
        if token.isascii() and token.isalnum():
            yield token
        else:
            optional = "?" if _CONTROL.match(token) else ""
            yield f"(?:{escape}(?:{_spellings(token)})){optional}"
        escape = f"{_QUOTING}{{0,{_MAX_QUOTING}}}"


def _spellings(char: str) -> str:
    """Return a pattern for the ways to write a character, each without its first backslash."""
    is_byte = "\udc80" <= char <= "\udcff"  # of a value that is not UTF-8
    data = char.encode(errors="surrogateescape" if is_byte else "surrogatepass")
    units = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    then = f"{_QUOTING}{{1,{_MAX_QUOTING}}}"
    spellings = [
        "".join(f"{_PERCENT}(?i:{byte:02x})" for byte in data),
        then.join(f"x(?i:{byte:02x})" for byte in data),
        then.join(f"{byte:03o}" for byte in data),
        then.join(f"u(?i:{unit})" for unit in units),
        None if char.isascii() else f"x{ord(char):02x}",  # a spelling twice takes exponential time
        f"U(?i:{ord(char):08x})",
        _LETTERS.get(char),
        None if char in "\r\n" else re.escape(char),  # lines stay apart, and keep their numbers
        "\ufffd" if is_byte else None,
    ]
    return "|".join(filter(None, spellings))
