"""Small values that both hosts.yaml and the command line take. Each parser raises ValueError."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dflashctl.agent.common.errors import UsageError

T = TypeVar("T")

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_DAYS = 1000
MAX_TAG_LENGTH = 50


def parsed(flag: str, parse: Callable[[str], T], text: object) -> T | None:
    """Parse an option's value, or raise a UsageError that names the option."""
    try:
        return None if text is None else parse(str(text))
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def parse_duration(text: object) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(text).strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a duration: write seconds, or 90s, 8m or 2h")
    if (seconds := float(found[1]) * _SECONDS[found[2]]) > _MAX_DAYS * _SECONDS["d"]:
        raise ValueError(f"{text!r} is over the limit of {_MAX_DAYS:,} days")
    return seconds


def parse_tag(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+=@,-]*", text) or len(text) > MAX_TAG_LENGTH:
        raise ValueError(
            f"{text!r} cannot be a tag, which names a folder and a log: use up to 50 letters, "
            "digits and _ . + = @ , - and start with a letter or digit"
        )
    return text


def parse_session(text: str) -> str:
    # tmux rewrites `.` and `:` in a name, and expands `#`.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}", text):
        raise ValueError(f"{text!r} cannot name a tmux session: use letters, digits, _ and -")
    return text


def parse_gpus(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,3}", part) for part in parts):
        raise ValueError(f"{text!r} is not a list of GPUs: write their indexes, such as 2,3")
    if len(set(map(int, parts))) < len(parts):
        raise ValueError(f"{text!r} names a GPU twice")
    return [int(part) for part in parts]


def parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name a variable: write NAME=value, or NAME for a secret")
    return name, value if equals else None


def parse_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(
            f"{text!r} is not a regular expression ({error}): put \\ before a literal ( [ * or +"
        ) from None
    return text


def parse_progress_pattern(text: str) -> str:
    groups = re.compile(parse_pattern(text)).groupindex
    if unknown := sorted(groups.keys() - {"step", "total", "loss", "tokens_per_s"}):
        raise ValueError(f"the group {unknown[0]!r} is not step, total, loss or tokens_per_s")
    if not groups.keys() & {"step", "loss"}:
        raise ValueError(r"it needs a group named step or loss, such as: update (?P<step>\d+)")
    return text


class Destination(NamedTuple):
    user: str | None
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Destination":
        found = re.fullmatch(
            r"(?:ssh://)?(?:(\w[\w.@\\-]*)@)?(\w[\w.+-]*|\[[\w:.%]+\])(?::([0-9]{1,5}))?", text
        )
        if not found or not 0 < int(found[3] or 22) < 65536:
            raise ValueError(f"{text!r} is not [user@]host[:port], or an alias from the ssh config")
        return cls(found[1], found[2].strip("[]"), int(found[3]) if found[3] else None)

    @property
    def login(self) -> str:
        return f"{self.user}@{self.host}" if self.user else self.host
