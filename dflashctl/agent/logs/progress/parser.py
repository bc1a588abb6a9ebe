"""Parse the step, loss and throughput from one line of a log."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

_NUMBER = r"[-+]?(?:\d{1,20}(?:,\d{3}){0,6}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|nan\b|inf\b)"
_WHOLE = r"\d{1,15}(?:,\d{3}\b){0,4}"
_COUNT = rf"(?:['\"]?\s?[=:]|\s)\s{{0,12}}\[?({_WHOLE})\b(?!\.\d)(?:\s?/\s{{0,12}}({_WHOLE}))?"
_STEP = re.compile(rf"(?<![\w/])(?:train/)?(?:global_)?(?:step|iter|iteration){_COUNT}", re.I)
_BATCH = re.compile(rf"(?<![\w/])batch(?!\S?[=:]\s?\d+\b(?!\s?/)){_COUNT}", re.I)  # not its size
_LOSS = re.compile(
    r"(?<![\w/])(?:train(?:ing)?[_/]|step_)?loss(?:_step)?['\"]?(\s?[=:]|\s)\s{0,12}"
    rf"(?:['\"]|tensor\()?({_NUMBER})",
    re.IGNORECASE,
)
_TOKENS = r"tok(?:en)?s?(?:/s(?:ec)?|_per_s(?:ec(?:ond)?)?)"
_RATE = re.compile(
    rf"(?:\b|_)(?:{_TOKENS}|tps)['\"]?\s?[=:]\s{{0,12}}['\"]?({_NUMBER})([KM]?)\b"
    rf"|\b({_NUMBER}) ?([KM]?) ?{_TOKENS}\b(?![=:])",
    re.IGNORECASE,
)
_STEP_TIME = re.compile(
    r"\b(?:time|dt):? (\d{1,9}\.?\d{0,9}) ?ms\b|iteration \(ms\): ([\d.]{1,18})"
)
_NAN_GRADIENT = re.compile(r"grad[_ ]norm['\"]?\s?[=:]\s{0,12}['\"]?-?(?:nan|inf)\b", re.IGNORECASE)
_SCALE = {"": 1, "k": 1e3, "m": 1e6}
# A step alone counts only as `step=N`: "Step 1: download" and "iteration 0 of a retry" do not.
_PLAIN_STEP = re.compile(r"(?:^|[\s|\]])(?:global_)?step=\d+\b(?!\.\d)")
_EVALUATION = re.compile(
    r"(?<![\w/.-])(?:val|valid\w*|eval|evaluat\w+|test|testing|held-out|best)\b(?![/.=])", re.I
)
_EPOCH = re.compile(r"\bepoch\W{0,3}(\d{1,6})", re.IGNORECASE)
# tqdm, with a total or without.
_BAR = re.compile(
    r"(?:\d{1,3}%\|[^|]{0,400}\| {0,9}([\d.]{1,15}[kMG]?)/([\d.]{1,15}[kMG]?)|\b(\d{1,15})it) "
    r"\[([^\]]{0,1000})\]"
)
_BAR_RATE = re.compile(r"(\d{1,9}\.?\d{0,9})(?:(it|steps?|batch|ba)/s|s/(?:it|step|batch|ba))")
_TRAINING = re.compile(r"train|epoch|step|iter|tun(?:e|ing)|^[\W\d]*$|^\[rank\d+\]\W*$", re.I)
_NOT_TRAINING = re.compile(
    r"load|fetch|map\b|tokeniz|generat|sanity|predict|sav|writ|process|split", re.I
)
_HINTS = ("step", "loss", "Step", "Loss", "STEP", "LOSS", "%|", "it [")
_MAX_LINE_LENGTH = 4096


class Reading(TypedDict, total=False):
    step: int
    total_steps: int
    loss: float | None  # None when it is not finite
    tokens_per_s: float
    steps_per_s: float
    epoch: int  # of a bar that starts again with each
    bar: bool
    aside: str  # activity that is not training, such as an evaluation's bar


Parser = Callable[[str], Reading]


def may_hold_progress(text: str) -> bool:
    return any(map(text.__contains__, _HINTS))


def parse_progress(line: str) -> Reading:
    """Return what a progress line states. Any other line gives an empty reading."""
    if not may_hold_progress(line):
        return {}
    line = line[:_MAX_LINE_LENGTH]
    if bar := _BAR.search(line):
        glued = _parse_text(line[bar.end() :])
        return glued if "loss" in glued and "step" in glued else _with(_parse_bar(bar), glued)
    return _parse_text(line)


def custom_parser(pattern: re.Pattern[str]) -> Parser:
    """Make a parser from a pattern with the groups `step`, `total`, `loss` or `tokens_per_s`."""

    def parse(line: str) -> Reading:
        found = pattern.search(line[:_MAX_LINE_LENGTH])
        values = {}
        for name, text in found.groupdict().items() if found else ():
            with suppress(ValueError, AttributeError):
                values[name] = _value(*re.split(r"(?=[kKM]$)", text.strip()))
        reading: Reading = {}
        if "loss" in values:
            reading["loss"] = values["loss"]
        if (step := values.get("step")) is not None:
            reading["step"] = int(step)
        if total := values.get("total"):
            reading["total_steps"] = int(total)
        if rate := values.get("tokens_per_s"):
            reading["tokens_per_s"] = rate
        return reading

    return parse


def _with(bar: Reading, glued: Reading) -> Reading:
    if "loss" not in glued:
        return bar
    return glued if "aside" in bar else {**bar, **glued}


def _parse_text(line: str) -> Reading:
    step, loss = _STEP.search(line) or _BATCH.search(line), _LOSS.search(line)
    if not (step and loss):
        # Indented lines are source code in a traceback, or a dump of settings.
        stated = loss and (loss[1].strip() or _EPOCH.search(line))
        if line.startswith("  ") or not (stated or _PLAIN_STEP.search(line)):
            return {}
    if not (first := loss or step):
        return {}
    if _EVALUATION.search(line, 0, first.start()) or "train_runtime" in line:
        return {"aside": line[:200]}
    reading = _measures(line)
    if step:
        reading["step"] = int(step[1].replace(",", ""))
    if step and step[2]:
        reading["total_steps"] = int(step[2].replace(",", ""))
    if (timed := _STEP_TIME.search(line)) and (milliseconds := _float(timed[1] or timed[2])):
        reading["steps_per_s"] = 1000 / milliseconds
    return reading


def _parse_bar(bar: re.Match[str]) -> Reading:
    label, done, total = bar.string[: bar.start()], bar[1] or bar[3], bar[2]
    reading, rate = _measures(bar[4]), _BAR_RATE.search(bar[4])
    counts_steps = done.isdigit() and (total or "0").isdigit() and "B/s" not in bar[4]
    named = "loss" in reading or (_TRAINING.search(label) and not _NOT_TRAINING.search(label))
    if not counts_steps or not named or _EVALUATION.search(label) or "examples/s" in bar[4]:
        return {"aside": f"{label[:100]}{done}"}
    reading["step"], reading["bar"] = int(done), True
    if total:
        reading["total_steps"] = int(total)
    if rate and (value := _float(rate[1])):
        reading["steps_per_s"] = value if rate[2] else 1 / value
    if epoch := _EPOCH.search(label):
        reading["epoch"] = int(epoch[1])
    return reading


def _measures(text: str) -> Reading:
    reading: Reading = {}
    if loss := _LOSS.search(text):
        value = _value(loss[2])
        # The Hugging Face Trainer prints a NaN loss as 0.
        reading["loss"] = None if value == 0 and _NAN_GRADIENT.search(text) else value
    rate = _RATE.search(text)
    if rate and (tokens := _value(rate[1] or rate[3], rate[2] or rate[4] or "")) is not None:
        reading["tokens_per_s"] = tokens
    return reading


def _value(text: str, unit: str = "") -> float | None:
    """Parse a number. NaN and infinity become None, since JSON cannot hold them."""
    value = float(text.replace(",", "")) * _SCALE[unit.lower()]
    return value if math.isfinite(value) else None


def _float(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None
