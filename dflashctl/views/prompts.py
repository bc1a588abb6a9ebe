"""Questions to a person at a terminal. They go to stderr, like all that is not a result."""

from collections.abc import Callable
from typing import TypeVar

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.views.console import can_prompt, err, plain, show

T = TypeVar("T")


def ask(question: str, default: str, parse: Callable[[str], T]) -> T:
    """Ask a question, and repeat it as long as `parse` raises ValueError."""
    while True:
        answer = _read(f"{question} [{default}]: " if default else f"{question}: ")
        try:
            return parse(answer or default)
        except ValueError as error:
            show(plain(str(error), "red"), err)


def agree(question: str) -> bool:
    return _read(f"{question} [y/N] ").lower() in ("y", "yes")


def _read(prompt: str) -> str:
    try:
        return err.input(plain(prompt, "bold")).strip()
    except (EOFError, UnicodeDecodeError):
        err.print()
        raise CheckFailed("there was no answer, so nothing was changed", "run it again") from None


def confirm_launch(reason: str) -> bool:
    return confirm(reason, "Replace it and launch?")


def confirm(reason: str, question: str = "Go on?") -> bool:
    """Give the reason for a question, and ask it. Return False if there is no terminal."""
    if can_prompt():
        show(plain(reason, "yellow"), err)
    return can_prompt() and agree(question)
