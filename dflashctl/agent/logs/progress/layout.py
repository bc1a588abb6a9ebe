"""Decide which of a line's numbers is the step, which is the loss, and which are metrics.

The decision is made once for each template, so further lines of a print statement cost little.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache

from ...common.messages import MAX_METRICS
from . import names
from .fields import Field, fields_of
from .reading import COUNTER, REPORT, STEP_WITH_LOSS, STEP_WITH_PART, SUMMARY, checksum
from .tokens import IDLE_LABEL, Template

# Text with none of these is prose. `#` stands for a number.
_MAY_MEASURE = re.compile(
    r"[=:][ '\"\[]*#|# ?(?:/|of) *#|loss|cost|step|iter|epoch|epis|batch|upd|round|val|test"
)
_SETTINGS_OBJECT = re.compile(r"(?:Namespace|Config|Arguments|dict)\(")
_FLAG = re.compile(r"[=:] ?(?:True|False|None)\b")
_MAX_FLAGS = 3  # a line with more is a dump of settings
_SETTINGS_NAME = re.compile(r"(?:num_|max_)?epochs|batch_size")
_CHECKPOINT = re.compile(r"\b(?:load(?:ed|ing)|resum\w+|restor\w+|sav(?:ed|ing))\b", re.I)
_TRAINING = re.compile(r"\btrain|epoch", re.I)
_GAUGE = re.compile(r"mem|ram\b|queue|disk|usage|util|rank|gpu|worker|node", re.I)
_DURATION = re.compile(r" ?(?:m?s|secs?|seconds?|min|minutes?)\b")
_AMOUNT = re.compile(r"sample|token|time|size|seen|example|frame|len|sec", re.I)
_TOKEN_RATE = r"tok(?:en)?s?(?:/|[_ ]per[_ ])s(?:ec(?:ond)?)?(?![a-z])"
_RATE_NAME = re.compile(rf"{_TOKEN_RATE}|\b[tw]ps$", re.I)
_RATE_UNIT = re.compile(rf" ?[KM]? ?({_TOKEN_RATE})(?![\w/]* ?[=:]| +$)", re.I)
_STEP_TIME = re.compile(r"\b(?:time|dt):? *#? ?ms\b|iteration \(ms\): *#|# ?ms/step")
_NOT_WORDS = re.compile(r"[\W\d]+")


@dataclass
class Layout:
    shape: int
    strength: int = 0
    step: Field | None = None
    total: int | None = None  # the index of a number, as below
    epoch: Field | None = None
    activity: Field | None = None
    loss: Field | None = None
    evaluation: bool = False
    rate: Field | None = None
    rate_name: str = ""
    milliseconds: int | None = None
    metrics: dict[str, int] = field(default_factory=dict)
    watched: list[str] = field(default_factory=list)  # metrics that show divergence if NaN
    norm: str = ""  # the gradient norm's name
    unnamed: list[int] = field(default_factory=list)


@lru_cache(maxsize=256)
def layout_of(template: Template, in_bar: bool) -> Layout | None:
    """Return the meaning of a line's numbers, or None if they say nothing of a job's progress."""
    text = "#".join(template.gaps)
    fields = [one for one in fields_of(template) if not names.is_bookkeeping(one.name)]
    # The closing summary of Weights & Biases repeats the job's values.
    if text.startswith("wandb: ") or not (in_bar or _MAY_MEASURE.search(text.lower())):
        return None
    if not fields or _is_settings(text, fields):
        return None
    layout = Layout(checksum(_NOT_WORDS.sub("", text)))
    values = [one for one in fields if _is_value(one)]
    head = [one for one in fields if not values or one.index < values[0].index]
    step = _step(fields, head)
    layout.epoch = _epoch(fields, head, step)
    training = [one for one in values if not one.evaluation]
    losses = [one for one in training if _is_loss(one)]
    counted = in_bar or bool(step or layout.epoch)
    settings = not counted and any(_SETTINGS_NAME.fullmatch(one.name) for one in fields)
    if not settings and "train_runtime" not in text and not (step and step.evaluation):
        layout.loss = _loss(losses, counted, len(values))
    _add_measures(layout, fields, step, counted or bool(layout.loss))
    layout.norm = next((one.key for one in training if names.is_gradient_norm(one.name)), "")
    watched = [layout.loss] if layout.loss else losses
    layout.watched = [one.key for one in watched] or [layout.norm] * bool(layout.norm)
    layout.evaluation = any(one.evaluation and "best" not in one.key.lower() for one in values)

    if step and not step.evaluation and _counts_training(step, text, bool(losses), bool(values)):
        layout.step, layout.total = step, _total(step, fields)
        layout.strength = _strength(losses, values)
        if _CHECKPOINT.search("".join(template.gaps[: step.index + 1])):
            layout.strength, layout.loss, layout.watched = COUNTER, None, []
    elif layout.loss or (losses and (layout.epoch or head)):
        layout.strength = SUMMARY
        layout.unnamed = [one.index for one in head if _may_count(one, layout.epoch)]
    else:
        layout.activity = _activity(step, fields, layout.epoch)
    if not layout.loss and _CHECKPOINT.search(text):
        layout.metrics = {}  # the numbers are in a file's name, or repeat earlier ones
    found = layout.strength or layout.metrics or layout.activity or layout.epoch
    return layout if found else None


def _is_settings(text: str, fields: list[Field]) -> bool:
    """Whether this is a dump of settings, or one indented assignment as in source code."""
    if _SETTINGS_OBJECT.search(text) or len(_FLAG.findall(text)) > _MAX_FLAGS:
        return True
    counts = fields[0].total is not None and names.step_rank(fields[0].name) > names.FRACTION
    measured = counts or "/" in fields[0].name or ("train" in text.lower() and ": #" in text)
    return text.startswith("  ") and len(fields) == 1 and not measured


def _is_value(one: Field) -> bool:
    return bool(one.name) and (not one.whole or names.loss_rank(one.name) > 1)


def _is_loss(one: Field) -> bool:
    """Whether this is a loss or a part of one, unlike `cost 0.5 s`."""
    rank = names.loss_rank(one.name)
    return rank > 1 or (rank == 1 and not _DURATION.match(one.after))


def _is_fraction(one: Field) -> bool:
    """Whether this counts toward a total, unlike `waited 5/60 s` or `memory 3/80 GiB`."""
    idle = IDLE_LABEL.search(one.before) or _GAUGE.search(one.name) or _DURATION.match(one.after)
    return one.total is not None and not idle


def _step(fields: list[Field], head: list[Field]) -> Field | None:
    """Return the best-named counter, or else the last fraction that is not a named value."""
    best, best_rank = None, 0
    for one in fields:
        rank = names.step_rank(one.name) if one.whole else 0
        plural = one.name.endswith("s") and not one.explicit and one.total is None
        if _DURATION.match(one.after) or (plural and rank == names.FRACTION):
            continue
        if rank == names.BATCH and one.total is None and one.name.lower() == "batch":
            rank = 0 if one.explicit else names.FRACTION  # `batch=32` may be a size
        elif rank <= names.BATCH and _is_fraction(one) and not names.is_epoch(one.name):
            bare = not (one.name or best or one.before.endswith("("))
            leads = one in head or bare or "step" in one.name
            rank = names.FRACTION if leads and not _RATE_UNIT.match(one.after) else 0
        if rank > best_rank or rank == best_rank == names.FRACTION:
            best, best_rank = one, rank
    return best


def _total(step: Field, fields: list[Field]) -> int | None:
    """Return the step's total, which `iteration 5/99 | global_step: 5` states beside it."""
    beside = (one.total for one in fields if names.step_rank(one.name) > names.FRACTION)
    if step.total is None and names.step_rank(step.name) == names.GLOBAL_STEP:
        return next(beside, None)
    return step.total or next((x.index for x in fields if x.whole and names.is_total(x.name)), None)


def _epoch(fields: list[Field], head: list[Field], step: Field | None) -> Field | None:
    """Return the named epoch, or the number right before a bare step, as in `[2][10/40]`."""
    for one in fields:
        if one.whole and names.is_epoch(one.name):
            return one
    if step and not step.name and step in head[1:]:
        one = head[head.index(step) - 1]
        return one if one.whole and re.fullmatch(r"\]? ?\[ *", one.after) else None
    return None


def _loss(losses: list[Field], counted: bool, values: int) -> Field | None:
    """Return the training loss. Of several parts with no total, none is the loss."""
    best = max(losses, key=lambda one: names.loss_rank(one.name), default=None)
    if not best:
        return None
    rank = names.loss_rank(best.name)
    if counted:
        return best if rank != 2 or sum(names.loss_rank(x.name) == 2 for x in losses) == 1 else None
    stated = best.explicit or (not best.whole and best.name.count(" ") < 2)
    # With no counter, a lone `aux_loss: 0.01` is as likely a setting or one line of a block.
    whole_loss = re.search(r"train.*(?:entropy|ce) ?loss", best.name, re.I)
    alone = rank == 2 and len(losses) == 1 and values > 1
    return best if stated and (rank > 2 or whole_loss or alone) else None


def _add_measures(layout: Layout, fields: list[Field], step: Field | None, counted: bool) -> None:
    start = step.index if step else next((one.index for one in fields if _is_value(one)), 0)
    for one in fields[:MAX_METRICS]:
        unit = _RATE_UNIT.match(one.after)
        if not one.evaluation and not layout.rate and (unit or _RATE_NAME.search(one.name)):
            layout.rate, layout.rate_name = one, unit[1] if unit and not one.explicit else one.key
        if _STEP_TIME.search(f"{one.before}#{one.after[:9]}".replace("# ms", "#ms")):
            layout.milliseconds = layout.milliseconds or one.index
        if counted or one.evaluation:
            wanted = _is_value(one) or one.explicit
        else:  # outside a progress line, a whole number is rarely a measurement
            wanted = one.explicit and (not one.whole or "/" in one.name)
        # A logger's `train.py:12` stands before the step.
        wanted &= not (one.whole and one.before.endswith(":") and one.index < start)
        if unit and not one.explicit and not one.evaluation:
            layout.metrics.setdefault(unit[1], one.index)
        elif wanted and one is not step and one is not layout.epoch and one.total is None:
            layout.metrics.setdefault(one.key, one.index)


def _counts_training(step: Field, text: str, has_loss: bool, has_values: bool) -> bool:
    """Whether a counter is the training step, unlike `Step 1: download` or `shard 3/8`."""
    if has_loss:
        return True
    rank = names.step_rank(step.name)
    if has_values or (rank > names.FRACTION and "/s" in text):
        return rank > names.BATCH or bool(_TRAINING.search(text))
    if rank == names.BATCH:
        return step.before.endswith("[batch=")
    plain = step.before.endswith("=") and not text.startswith("  ")
    plain = plain or (rank == names.GLOBAL_STEP and step.explicit)
    last = step.total is not None and not _NOT_WORDS.sub("", step.after)
    alone = last or _NOT_WORDS.sub("", text) == step.name
    return rank > names.FRACTION and (plain or alone)


def _strength(losses: list[Field], values: list[Field]) -> int:
    if not losses:
        return COUNTER
    reports = any(one.evaluation and "loss" in one.name.lower() for one in values)
    whole = any(names.loss_rank(one.name) > 2 for one in losses)
    return REPORT if reports else STEP_WITH_LOSS if whole else STEP_WITH_PART


def _may_count(one: Field, epoch: Field | None) -> bool:
    launcher_prefix = (one.index == 0 and one.after.startswith(": ")) or "]<" in one.after
    excluded = _AMOUNT.search(one.name) or _DURATION.match(one.after) or launcher_prefix
    return one.whole and one is not epoch and not excluded and not IDLE_LABEL.search(one.name)


def _activity(step: Field | None, fields: list[Field], epoch: Field | None) -> Field | None:
    """Return a counter of work that is not training: a fraction, or an evaluation's batch."""
    fractions = [one for one in fields if _is_fraction(one)]
    if step and (step.evaluation or epoch) and not IDLE_LABEL.search(step.before):
        return step
    return fractions[-1] if fractions else None
