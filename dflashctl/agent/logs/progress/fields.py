"""Name each number of a line, and tell whether it belongs to an evaluation."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .names import is_evaluation, name_before
from .tokens import Template

# A word that stands alone says what the numbers after it measure, as in `val: loss 2 acc 0.5`.
_SCOPE = re.compile(
    r"(?<![\w/.=-])(train(?:ing)?|val|valid(?:at\w+)?|eval(?:uat\w+)?|test(?:ing)?|held-out|best)"
    r"\b(?![/=-]|\.\w|: n/a)",
    re.IGNORECASE,
)
# What follows such a label is a model's text, whatever it looks like.
SAMPLE_LABELS = (
    "sample",
    "prompt",
    "completion",
    "response",
    "generated",
    "output",
    "answer",
    "question",
    "text",
)
_SAMPLE = re.compile(
    rf"(?<![\w/-])(?:{'|'.join(SAMPLE_LABELS)})(?: \w+)?['\"\]]?:(?! *[-{{\d])",
    re.IGNORECASE,
)
# The name of a value may stand before its step, as in `Loss at step 5: 2.5`.
_AT = re.compile(r"\b(loss|cost)\b[^:=]{0,20} (?:at|after|in|for) (\w+) *$", re.IGNORECASE)
_NAME_AFTER = re.compile(r"(?:epoch|batch|step|iter)\b")


@dataclass(eq=False)
class Field:
    index: int  # among the line's numbers
    name: str  # empty for a number with no name
    explicit: bool  # `=` or `:` ties the name to the number
    whole: bool
    scope: str  # "val", "eval", "test" or "best", or empty for training
    before: str
    after: str
    total: int | None = None  # the index of the number after a slash

    @property
    def evaluation(self) -> bool:
        return bool(self.scope) or is_evaluation(self.name)

    @property
    def key(self) -> str:
        """The field's name as a metric. An evaluation's never equals a training one."""
        name = self.name.replace(" ", "_")
        return f"{self.scope}_{name}" if self.scope and not is_evaluation(name) else name


def fields_of(template: Template) -> list[Field]:
    """Return the fields of a line, in order. Dates, times and a model's text are left out."""
    gaps, scope = template.gaps, ""
    fields: list[Field] = []
    text = "0".join(gaps)
    sample = _SAMPLE.search(text)
    position, end = 0, sample.end() if sample else len(text)
    for index, kind in enumerate(template.kinds()):
        before, after = gaps[index : index + 2]
        position += len(before) + 1
        if position > end:
            break
        previous = fields[-1] if fields and fields[-1].index == index - 1 else None
        if previous and previous.whole and kind == "whole" and before.strip() in ("/", "of"):
            previous.total, previous.after = index, after
            continue
        if previous and previous.whole and kind == "whole" and before == "-":
            previous.index, previous.after = index, after  # a range, as in `Batch [0-50]`
            previous.name = suffix[0] if (suffix := _NAME_AFTER.match(after)) else previous.name
            continue
        name, explicit = name_before(before, index > 0)
        if previous and before.strip() in (":", "=") and (at := _AT.search(previous.before)):
            name, explicit, previous.name = at[1], True, at[2]
        if suffix := _NAME_AFTER.match(after):
            name = suffix[0]
        for word in _SCOPE.findall(before):
            # `best 1.9`, `best loss 1.9` and `val: 1.9` name one number and no more.
            if kind != "decimal" or not (name == word or (word.lower() == "best" and word in name)):
                scope = _scope_of(word.lower())
        if kind != "clock":
            fields.append(Field(index, name, explicit, kind == "whole", scope, before, after))
    return fields


def label_scope(label: str) -> str:
    """Return the scope that a progress bar's label begins with."""
    word = _SCOPE.search(label)
    return _scope_of(word[1].lower()) if word else ""


def _scope_of(word: str) -> str:
    if word.startswith("train"):
        return ""
    return word[:4] if word.startswith(("eval", "test", "best")) else "val"
