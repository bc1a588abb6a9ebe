"""The tags that commands on this machine have seen, for completion in a shell."""

from collections.abc import Iterable
from pathlib import Path

from dflashctl.project.cache import Memo


def known_tags(root: Path) -> list[str]:
    return sorted(Memo("tags", str(root)).known)


def remember_tags(root: Path, tags: Iterable[str | None]) -> None:
    with Memo("tags", str(root)) as memo:
        for tag in filter(None, tags):
            memo.note(tag, True)
