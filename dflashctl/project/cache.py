"""The tags that this laptop has seen, for completion in a shell."""

from collections.abc import Iterable
from pathlib import Path

from dflashctl.config.cache import JsonCache


def known_tags(root: Path) -> list[str]:
    return sorted(JsonCache("tags", str(root)).known)


def remember_tags(root: Path, tags: Iterable[str | None]) -> None:
    """Remember tags for completion in a shell."""
    with JsonCache("tags", str(root)) as cache:
        for tag in filter(None, tags):
            cache.note(tag, True)
