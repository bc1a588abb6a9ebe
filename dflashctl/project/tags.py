"""The tags that commands on this machine have seen, for completion in a shell."""

from collections.abc import Iterable
from pathlib import Path

from dflashctl.project.cache import JsonCache


def known_tags(root: Path) -> list[str]:
    return sorted(JsonCache("tags", str(root)).known)


def remember_tags(root: Path, tags: Iterable[str | None]) -> None:
    with JsonCache("tags", str(root)) as cache:
        for tag in filter(None, tags):
            cache.note(tag, True)
