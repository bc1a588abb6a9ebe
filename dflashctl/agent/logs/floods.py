"""Choose the parts of a flood of errors that are worth reading.

A job that catches an error at each sample can print megabytes of tracebacks a second. Once an
attempt is flooded, an error that the job may have caught counts only among the log's last lines.
So the rest can be skimmed for progress, with the same findings as if it had been read in full.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

# An attempt is flooded after this many lines of errors.
FLOOD_LINES = 5000
LAST_LINES = 300
# The lines that are read before those that count, to see the traceback that they are part of.
_RUN_UP = 120
WINDOW = LAST_LINES + _RUN_UP


def parts(text: str, rare: Iterable[int], unfinished: int) -> Iterator[tuple[str, bool]]:
    """Cut whole lines into parts, and yield each with whether it must be read in full.

    `rare` are the indexes of lines that count wherever they stand, and `unfinished` is how many
    lines at the start still follow such a line.
    """
    lines = text.split("\n")[:-1]
    windows = [(0, unfinished), *((at - _RUN_UP, at + LAST_LINES) for at in sorted(rare))]
    windows.append((len(lines) - WINDOW, len(lines)))
    done = 0
    for start, end in sorted(windows):
        for upto, in_full in ((start, False), (min(end, len(lines)), True)):
            if upto > done:
                yield "\n".join(lines[done:upto]) + "\n", in_full
                done = upto
