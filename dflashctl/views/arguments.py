"""Find the arguments and variables that differ between runs, as the columns of a table."""

import re
from collections.abc import Sequence

from dflashctl.agent.common.messages import ListedRun

_FLAG = re.compile(r"--?([^\W\d][^=\s]*)(?:=(.*))?", re.DOTALL)
# Hydra's overrides, which may start with + or ++.
_ASSIGNMENT = re.compile(r"\+{0,2}([^\W\d][\w./@-]*)=(.*)", re.DOTALL)
_GIVEN = "yes"


def differing(runs: Sequence[ListedRun]) -> dict[str, list[str]]:
    """Return each run's value for each name that differs, is swept, or belongs to a lone run."""
    params = [run["trial"]["params"] if run["trial"] else {} for run in runs]
    if any(one.keys() != params[0].keys() for one in params):
        params = [{} for _ in runs]  # only the arguments mean the same in all of these runs
    rows = list(map(_settings, runs, params))
    columns = {}
    if len({run["command"] for run in runs}) > 1 and len({run["job"] for run in runs}) == 1:
        columns["command"] = [run["command"] or "" for run in runs]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name, "") for row in rows]
        forms = set(map(_blanked, values, params))
        # An argument that differs only by the parameters that fill it would repeat them.
        repeats = len(forms) == 1 and "\0" in min(forms)
        if name in params[0] or (not repeats and (len({*values}) > 1 or len(runs) == 1)):
            columns[name] = values
    return columns


def named_arguments(args: Sequence[str]) -> dict[str, str]:
    """Read `--lr 1`, `--lr=1` and `lr=1` alike. A value with no name gets its position as one."""
    found: dict[str, list[str]] = {}
    flag, position = None, 0
    for word in args:
        if match := _FLAG.fullmatch(word) or _ASSIGNMENT.fullmatch(word):
            name, value = match.groups()
            found.setdefault(name, []).extend([] if value is None else [value])
            flag = name if value is None else None
        elif flag and word != "--":
            found[flag].append(word)
        elif word == "--":
            flag = None
        else:
            position += 1
            found[f"arg{position}"] = [word]
    return {
        name: (" ".join(values) or "''") if values else _GIVEN for name, values in found.items()
    }


def _settings(run: ListedRun, params: dict[str, str]) -> dict[str, str]:
    job = {"job": run["job"]} if run["job"] else {}
    variables = {f"${name}": value for name, value in run["variables"].items()}
    # An argument may share a parameter's name and hold more than its value.
    return {**job, **params, **named_arguments(run["args"]), **variables}


def _blanked(value: str, params: dict[str, str]) -> str:
    for filled in sorted(filter(None, params.values()), key=len, reverse=True):
        value = value.replace(filled, "\0")
    return value
