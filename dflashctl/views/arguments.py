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
    rows = [_settings(run) for run in runs]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name, "") for row in rows] for name in names}
    always = names if len(runs) == 1 else {name for run in runs for name in _params(run)}
    columns = {n: values for n, values in columns.items() if len({*values}) > 1 or n in always}
    if len({run["command"] for run in runs}) > 1 and "job" not in columns:
        columns = {"command": [run["command"] or "" for run in runs], **columns}
    return _without_repeats(columns, runs)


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


def _settings(run: ListedRun) -> dict[str, str]:
    job = {"job": run["job"]} if run["job"] else {}
    params = _params(run)
    variables = {f"${name}": value for name, value in run["variables"].items()}
    # An argument may share a parameter's name and hold more than its value.
    return {**job, **params, **named_arguments(run["args"]), **variables}


def _params(run: ListedRun) -> dict[str, str]:
    return run["trial"]["params"] if run["trial"] else {}


def _without_repeats(
    columns: dict[str, list[str]], runs: Sequence[ListedRun]
) -> dict[str, list[str]]:
    """Show a sweep's parameter once, and not again in each argument that it was filled into."""
    params = [_params(run) for run in runs]
    names = {name for one in params for name in one}
    others = {name: values for name, values in columns.items() if name not in names}
    if all(params):
        blanked = {name: set(map(_blanked, values, params)) for name, values in others.items()}
        repeats = {n for n, forms in blanked.items() if len(forms) == 1 and "\0" in min(forms)}
    else:  # only the argument has a value for the runs that are no trials
        repeats = {
            name
            for name in names
            for values in others.values()
            if all(one[name] == v for one, v in zip(params, values, strict=True) if name in one)
        }
    return {name: values for name, values in columns.items() if name not in repeats}


def _blanked(value: str, params: dict[str, str]) -> str:
    for filled in sorted(filter(None, params.values()), key=len, reverse=True):
        value = value.replace(filled, "\0")
    return value
