"""A verdict in words, as both a terminal and a notice give it."""

from __future__ import annotations

from typing import NamedTuple

from .messages import Finding, Progress, RunStatus
from .text import duration, some

# Their message says all that the id would.
_UNNAMED = frozenset({"exception", "thread-died", "exit-code"})
_MAX_MESSAGE_LENGTH = 300


class Paragraph(NamedTuple):
    """Findings of one kind, folded."""

    severity: str
    title: str  # such as `drafter-1, drafter-2: fx-trace-race: `
    message: str
    advice: str


def after_state(status: RunStatus, later: float = 0) -> str:
    """What follows the state, such as ` for 2m 5s, step 12/400, loss 5.1234`."""
    state, seconds, text = status["state"], status["seconds"], ""
    if state == "failed" and status["exit_code"] is not None:
        text += f" with exit code {status['exit_code']}"
    if seconds is not None:
        text += f" {'for' if state == 'running' else 'after'} {duration(seconds + later)}"
    return text + "".join(f", {part}" for part in progress_parts(status["progress"]))


def progress_parts(progress: Progress) -> list[str]:
    step, total = progress["step"], progress["total_steps"]
    parts = []
    if step is not None:
        parts.append(f"step {step}/{total}" if total else f"step {step}")
    if progress["loss"] is not None:
        parts.append(f"loss {progress['loss']:g}")
    if progress["tokens_per_s"] is not None:
        parts.append(f"{progress['tokens_per_s']:,.0f} tok/s")
    if rate := progress["steps_per_s"]:
        figure = max(rate, 1 / rate)
        number = f"{figure:.3g}" if figure < 100 else f"{figure:,.0f}"
        parts.append(f"{number} {'steps/s' if rate >= 1 else 's/step'}")
    if progress["eta_seconds"]:
        parts.append(f"{duration(progress['eta_seconds'])} left")
    return parts


def paragraphs(findings: list[Finding]) -> list[Paragraph]:
    groups: dict[object, list[Finding]] = {}
    for found in findings:
        same_cause = found["thread"] and found["id"] not in _UNNAMED
        key = (found["id"], found["severity"], None if same_cause else found["message"])
        groups.setdefault(key, []).append(found)
    return [_paragraph(group) for group in groups.values()]


def in_words(host: str, status: RunStatus) -> str:
    lines = [f"{status['tag']} on {host}: {status['state']}{after_state(status)}"]
    for severity, title, message, advice in paragraphs(status["findings"]):
        lines += [f"{severity}: {title}{message}", f"  {advice}"]
    return "\n".join(lines)


def _paragraph(group: list[Finding]) -> Paragraph:
    first = group[0]
    threads = sorted(found["thread"] for found in group if found["thread"])
    ranks = sorted({rank for found in group for rank in found["ranks"]})
    who = some(threads, 8)
    if threads and first["id"] in _UNNAMED:
        who = f"thread{'s' * (len(threads) > 1)} {who} died"
    if ranks:
        where = f"rank{'s' * (len(ranks) > 1)} {some(list(map(str, ranks)), 8)}"
        who = f"{where}, {who}" if who else where
    names = [who, "" if first["id"] in _UNNAMED else first["id"]]
    message = first["message"]
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[:_MAX_MESSAGE_LENGTH].rsplit(" ", 1)[0] + " ..."
    message += f" (log line {first['line']})" if first["line"] else ""
    title = "".join(f"{name}: " for name in names if name)
    return Paragraph(first["severity"], title, message, first["advice"])
