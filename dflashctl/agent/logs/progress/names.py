"""Find the name that stands before a number, and tell what the name means."""

from __future__ import annotations

import re

from ...common.messages import MAX_METRICS, Metrics

# An evaluation reports last, when the statistics of each layer may have taken all the room.
_ROOM_FOR_EVALUATIONS = 50
_MAX_WORDS = 4
_MAX_LENGTH = 64
_WRAPPER = re.compile(r"(?:tensor|(?:Device)?[aA]rray|(?:np\.)?float\d*)\(\[*$")
_NOTE = re.compile(r"\s?\([^()]*\)$")
_DELIMITER = re.compile(r"\s{2,}| -+ |[^\w@/. -]|\b(?:INFO|DEBUG|WARNING)\b")
_UNIT = re.compile(r"[mun]?s|secs?|seconds|min|[KMG]i?[Bb]?|\w*/(?:s|sec|it|step|batch)\b\S*")
_FILLERS = {"in", "of", "over", "at", "to", "is", "for", "took", "on", "with", "and", "by", "x"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_STEPS = {
    **dict.fromkeys(("timestep", "timesteps", "gstep", "updates"), 5),
    **dict.fromkeys(("step", "steps"), 4),
    **dict.fromkeys(("iter", "iters", "iteration", "iterations", "itr", "it", "update"), 3),
    **dict.fromkeys(("episode", "round", "upd"), 2),
    **dict.fromkeys(("batch", "batches", "minibatch"), 1),
}
_PLURALS = ("steps", "iters", "iterations", "batches")
GLOBAL_STEP, FRACTION, BATCH = 5, 2, 1
_EVALUATION = re.compile(r"val|valid\w*|eval\w*|test|testing|dev|heldout|held|best")
# Words that may be joined to a step's name. With any other, as in `warmup_steps`, it is no step.
_OF_A_STEP = {"global", "total", "train", "training", "trainer", "cur", "current", "optim", "num"}
_NOT_OF_A_STEP = {"max", "warmup", "skipped", "nan", "per", "every", "accumulation", "last", "next"}
_OF_THE_LOSS = {"train", "training", "step", "batch", "lm", "reduced", "tok", "current", "cur"}
_OF_A_MEAN = {"total", "tot", "all", "avg", "average", "mean", "running", "epoch", "smooth"}
_NOT_A_LOSS = {"scale", "scaler", "weight", "coef", "time", "min", "max", "std", "factor", "tokens"}
_OTHER_LOSSES = ("xent", "nll", "cost", "crossentropy", "ce", "mse")
_BOOKKEEPING = {"pid", "rank", "lineno", "line", "port", "timestamp", "eta", "worker", "node"}


def name_before(gap: str, follows_number: bool) -> tuple[str, bool]:
    """Return the name at the end of this text, and whether `=` or `:` ties it to its number."""
    text = _WRAPPER.sub("", gap[-100:]).rstrip(" \t'\"[(#")
    text = text.removesuffix(" is") if text.lower().endswith("loss is") else text
    explicit = text.endswith((":", "="))
    pieces = _DELIMITER.split(_NOTE.sub("", text.rstrip(":= \t'\"")))
    words = pieces[-1].strip(" ./-").split()
    after_number = follows_number and len(pieces) == 1
    if after_number and len(words) > explicit and _UNIT.fullmatch(words[0]):
        del words[0]
    if not words or words[-1] in _FILLERS:
        return "", False
    name = " ".join(words[-_MAX_WORDS:])[-_MAX_LENGTH:]
    return (name, explicit) if re.search(r"[^\W\d]", name) else ("", False)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def step_rank(name: str) -> int:
    """Return how likely it is that a name is the step's, from 0 to GLOBAL_STEP."""
    words = words_of(name)
    joined = words_of(name.rpartition(" ")[2])
    if words[-1:] in (["idx"], ["id"], ["num"]):
        words, joined = words[:-1], joined[:-1]
    if not words or words[-1] not in _STEPS or _NOT_OF_A_STEP.intersection(words[-2:]):
        return 0
    if any(word not in _OF_A_STEP and not _EVALUATION.fullmatch(word) for word in joined[:-1]):
        return 0
    if words[-1] in _PLURALS and not {"global", "current", "cur"}.intersection(words):
        return 0 if _OF_A_STEP.intersection(words) else FRACTION  # `total_steps` is the total
    return GLOBAL_STEP if "global" in words[-2:] and words[-1] != "batch" else _STEPS[words[-1]]


def loss_rank(name: str) -> int:
    """Return 4 for the loss, 3 for its mean, 2 for a part of it, 1 for a synonym, and else 0."""
    words = words_of(name)
    if _NOT_A_LOSS.intersection(words):
        return 0
    rest = set(words) - {"loss", "losses", "function"} - _OF_THE_LOSS
    if any("loss" in word for word in words):
        return 4 if not rest else 3 if rest <= _OF_A_MEAN else 2
    if re.fullmatch(r"l_[a-z_]+", name):  # as `l_pix`, in BasicSR and its many forks
        return 2
    own = "".join(word for word in words if word not in ("train", "training", "avg"))
    return int(own in _OTHER_LOSSES)


def is_total(name: str) -> bool:
    words = words_of(name)
    return len(words) == 2 and words[0] in ("total", "max") and words[1] in _PLURALS


def is_epoch(name: str) -> bool:
    words = words_of(name.rpartition(" ")[2])
    return words[-1:] in (["epoch"], ["ep"]) and set(words[:-1]) <= _OF_A_STEP


def is_evaluation(name: str) -> bool:
    return any(map(_EVALUATION.fullmatch, words_of(name)))


def has_room_for(name: str, metrics: Metrics) -> bool:
    """Whether a run that has these metrics keeps one of this name."""
    excess = len(metrics) - MAX_METRICS
    return name in metrics or excess < 0 or (excess < _ROOM_FOR_EVALUATIONS and is_evaluation(name))


def is_gradient_norm(name: str) -> bool:
    words = words_of(name)
    named = "".join(words).endswith(("gradnorm", "gradientnorm", "gnorm")) or words == ["norm"]
    return named and not {"max", "clip"}.intersection(words)


def is_bookkeeping(name: str) -> bool:
    """Whether a number identifies a process or a moment, and so measures nothing."""
    last = name.rpartition(" ")[2].lower()
    return last in ("v_num", "time_ms", "gpu", "cuda") or last.rpartition("_")[2] in _BOOKKEEPING
