"""A run's state and progress as text, for both a terminal and a notification."""

from __future__ import annotations

from .messages import Metrics, Progress, RunStatus
from .text import duration

# A pause is mentioned from this length on.
_NOTABLE_PAUSE = 120.0


def after_state(status: RunStatus, later: float = 0) -> str:
    """Return the text after a state's name, such as ` for 2m 5s, step 12/400, loss 5.1`."""
    state, seconds, text = status["state"], status["seconds"], ""
    if state == "failed" and status["exit_code"] is not None:
        text += f" with exit code {status['exit_code']}"
    if seconds is not None:
        text += f" {'for' if state == 'running' else 'after'} {duration(seconds + later)}"
    parts = progress_parts(status["progress"])
    if state == "running" and status["startup"] and not status["startup"]["finished"]:
        waiting = "no step since the restart" if status["restarts"] else "no step yet"
        parts.append(status["startup"]["activity"] or waiting)
    elif state == "running" and (pause := long_pause(status)):
        parts.append(f"no step for {duration(pause + later)}")
    return text + "".join(f", {part}" for part in parts)


def long_pause(status: RunStatus) -> float | None:
    """Return the seconds since a live run's last step, if they have become minutes."""
    pause = status["seconds_since_step"]
    return pause if pause and pause >= _NOTABLE_PAUSE else None


def startup_text(status: RunStatus) -> str | None:
    """Return text such as `1m 5s: importing 9s, compiling 50s, other 6s`, if it says anything."""
    startup = status["startup"]
    if not startup or (total := sum(startup["seconds"].values())) < 1:
        return None
    times = sorted(startup["seconds"].items(), key=lambda item: item[0] == "other")
    parts = [f"{name} {duration(spent)}" for name, spent in times if round(spent)]
    named = any(name != "other" and round(spent) for name, spent in times)
    if not named and not startup["finished"]:
        return None
    return duration(total) + (f": {', '.join(parts)}" if named else "")


def metric_parts(metrics: Metrics) -> list[str]:
    return [f"{name} {'NaN' if v is None else f'{v:.6g}'}" for name, v in metrics.items()]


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
