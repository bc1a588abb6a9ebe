"""Turn one line of a log into readings: its step, its loss, its metrics or other activity."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from . import names, tables
from .bars import Bar, find_bar
from .fields import Field
from .layout import Layout, layout_of
from .reading import BAR_WITH_LOSS, COUNTER, STEP_WITH_LOSS, SUMMARY, Reading, checksum
from .tokens import MAX_LINE_LENGTH, finite, tokenize, whole

_MAY_SAY_SOMETHING = re.compile(r"[\d|]")
_WITHOUT_DIGITS = ("nan", "inf", "loss", "total")
_KEY_AND_VALUE = re.compile(r'"key": ("[^"]{1,64}"), "value"')
_SCALE = re.compile(r" ?([KM])\b")
_DIGITS = str.maketrans("", "", "0123456789 ")
_MAX_FRAMES = 4
_MIN_MILLISECONDS, _MAX_MILLISECONDS = 1e-3, 1e9  # of a step


def read_line(line: str, columns: Sequence[str] = ()) -> list[Reading]:
    """Return what a line states. `columns` is the header of the latest table, if any.

    There are several readings when something was printed right after a progress bar.
    """
    line = line[:MAX_LINE_LENGTH]
    readings: list[Reading] = []
    if not _MAY_SAY_SOMETHING.search(line) and not any(
        map(line.lower().__contains__, _WITHOUT_DIGITS)
    ):
        return []
    while len(readings) < _MAX_FRAMES and (bar := find_bar(line)):
        readings.append(_read_bar(bar, columns))
        line = bar.rest or ""
    reading = line and (_read_row(line) or _read_cells(line, columns) or _read_text(line))
    return [*readings, reading] if reading else readings


def parse_progress(line: str) -> Reading | None:
    """Return a line's reading if the line reports training, an evaluation or a progress bar."""
    readings = read_line(line)
    return next((one for one in readings if one.strength or one.bar or one.evaluation), None)


def read_with_pattern(pattern: re.Pattern[str], line: str) -> Reading | None:
    """Read a line by a pattern with the groups `step`, `total`, `loss` or `tokens_per_s`."""
    found = pattern.search(line[:MAX_LINE_LENGTH])
    values = {}
    for name, text in found.groupdict().items() if found else ():
        with suppress(ValueError, AttributeError):
            values[name] = finite(*re.split(r"(?=[kKM]$)", text.strip(), maxsplit=1))
    if not values:
        return None
    reading = Reading(STEP_WITH_LOSS, tokens_per_s=values.get("tokens_per_s"))
    if (step := values.get("step")) is not None:
        reading.step = int(step)
    reading.total = int(values.get("total") or 0) or None
    if "loss" in values:
        reading.loss_name, reading.loss = "loss", values["loss"]
        reading.bad = "loss" if reading.loss is None else ""
        reading.metrics = {"loss": reading.loss}
    return reading


def _read_text(line: str, in_bar: bool = False) -> Reading | None:
    if '"key": ' in line:  # MLPerf's events
        line = _KEY_AND_VALUE.sub(r"\1", line)
    template, numbers = tokenize(line)
    layout = layout_of(template, in_bar) if numbers else None
    if not layout:
        return None
    reading = Reading(layout.strength, layout.shape, evaluation=layout.evaluation)
    reading.metrics = {name: finite(numbers[index]) for name, index in layout.metrics.items()}
    _add_counters(reading, layout, numbers)
    if layout.loss:
        reading.loss_name, reading.loss = layout.loss.key, finite(numbers[layout.loss.index])
        reading.doubtful = layout.loss.whole and layout.loss.before.endswith(" ")
        # The Hugging Face Trainer prints a NaN loss as 0.
        if reading.loss == 0 and reading.metrics.get(layout.norm, 0) is None:
            reading.loss = None
        reading.metrics[reading.loss_name] = reading.loss
    reading.bad = next((one for one in layout.watched if reading.metrics.get(one, 0) is None), "")
    if layout.rate:
        reading.tokens_per_s = _scaled(layout.rate, numbers)
        if layout.rate_name in reading.metrics:
            reading.metrics[layout.rate_name] = reading.tokens_per_s
    time = None if layout.milliseconds is None else finite(numbers[layout.milliseconds])
    if time and _MIN_MILLISECONDS < time < _MAX_MILLISECONDS:
        reading.steps_per_s = 1000 / time
    return reading


def _add_counters(reading: Reading, layout: Layout, numbers: list[str]) -> None:
    def at(index: int | None) -> int | None:
        return None if index is None else whole(numbers[index])

    if layout.step:
        reading.step, reading.total = int(_scaled(layout.step, numbers) or 0), at(layout.total)
        reading.counter = layout.step.name.rpartition(" ")[2].lower()
    elif layout.activity:
        done, total = whole(numbers[layout.activity.index]), at(layout.activity.total)
        if total is None or done <= total:
            reading.activity, reading.total = done, total
    if layout.epoch:
        reading.epoch, reading.epochs = at(layout.epoch.index), at(layout.epoch.total)
    reading.unnamed = tuple(whole(numbers[index]) for index in layout.unnamed)


def _scaled(one: Field, numbers: list[str]) -> float | None:
    unit = _SCALE.match(one.after)
    return finite(numbers[one.index], unit[1] if unit else "")


def _read_bar(bar: Bar, columns: Sequence[str]) -> Reading:
    row = tables.table_line(bar.label)
    label = tables.as_text(columns, row.cells) if row and row.cells else ""
    # The scope is repeated, since the label's last word may not be its first.
    text = f"{label or bar.label} | {'val' if bar.evaluates else 'train'} | {bar.postfix}"
    reading = _read_text(text, in_bar=True) or Reading()
    has_loss = bool(reading.loss_name) or (
        reading.strength > 0 and any(map(names.loss_rank, reading.metrics))
    )
    reading.bar, reading.counter, reading.unnamed = True, "", ()
    reading.labelled = bool(row and row.cells) or bar.labelled_training
    reading.cells = row.cells if row else ()
    reading.shape = checksum("" if has_loss else bar.label.translate(_DIGITS))
    trains = has_loss or reading.labelled or bar.unlabelled
    if trains and bar.counts_steps and not bar.evaluates:
        reading.strength, reading.activity = BAR_WITH_LOSS if has_loss else COUNTER, None
        reading.step, reading.total = int(bar.done), int(bar.total or 0) or None
        reading.steps_per_s = bar.steps_per_s
        return reading
    done = None if bar.waits else finite(bar.done.rstrip("kMG"))
    metrics = reading.metrics if bar.evaluates else {}
    return Reading(shape=reading.shape, bar=True, activity=done, metrics=metrics)


def _read_row(line: str) -> Reading | None:
    """Read `| name | value |`, or the heading `| name/ | |` above such rows."""
    row = tables.name_and_value(line)
    if not row:
        return None
    name, value, indented = row
    if not value:
        return Reading(section=name) if name.endswith("/") else None
    # The rows count rollouts and updates too, which must not compete with the steps.
    is_step = names.step_rank(name) > names.FRACTION and "step" in name
    reading = (_read_text(f"{name}={value}") if is_step or "loss" in name else None) or Reading()
    with suppress(ValueError):
        reading.metrics = {} if is_step else {name: finite(value)}
    if reading.loss_name:
        reading.strength, reading.loss_name = SUMMARY, name
    reading.section = "" if indented else None
    return reading


def _read_cells(line: str, columns: Sequence[str]) -> Reading | None:
    found = tables.table_line(line)
    if found and found.cells and (reading := _read_text(tables.as_text(columns, found.cells))):
        reading.cells = found.cells
        return reading
    return found
