"""A run's state and progress as text, for both a terminal and a notification."""

from __future__ import annotations

from .messages import Progress, RunStatus
from .text import duration


def after_state(status: RunStatus, later: float = 0) -> str:
    """Return the text after a state's name, such as ` for 2m 5s, step 12/400, loss 5.1`."""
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
