"""The failures that the trainer explains without a traceback."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class TrainerError(Exception):
    """A failure with a known cause and a next step."""

    exit_code = 1

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}\n  {advice}")
        self.cause = cause


class InputError(TrainerError):
    """The settings, the data, the target or the output folder cannot be used as they are."""

    exit_code = 2


class BadRow(InputError):
    """A well-formed row that cannot be used with this target."""

    def __init__(self, cause: str, advice: str = "correct the row") -> None:
        super().__init__(cause, f"{advice}, or pass --bad-rows skip")


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def reason_for(error: BaseException) -> str:
    """Another library's failure and its cause, on one line."""
    causes = filter(None, [error, error.__cause__])
    return one_line(": ".join(map(str, causes)))


def install_command(packages: Sequence[str]) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def missing_packages(user: str, packages: Sequence[str]) -> InputError:
    return InputError(
        f"{user} needs {', '.join(packages)}, which {sys.executable} does not have",
        f"install with: {install_command(packages)}",
    )


@contextmanager
def writing(path: Path, then: str, *also: type[Exception]) -> Iterator[None]:
    """Turn a failed write into a TrainerError. `then` says how to go on once the disk is fixed."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        raise TrainerError(f"cannot write {path}: {error}", f"check the disk; {then}") from error
