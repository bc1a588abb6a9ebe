"""Read a user's small text file, up to a size limit."""

from pathlib import Path

from dflashctl.agent.common.errors import UsageError


def read_at_most(limit: int, path: Path, name: str, hint: str) -> bytes:
    """Read a file of at most `limit` bytes. Errors call it `name`, and give `hint`."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}", hint) from None
    if len(data) > limit:
        raise UsageError(f"{name} is over {limit:,} bytes", "is it the right file?")
    return data
