"""The results of `deploy`, `rollback` and `check`."""

from rich.cells import cell_len
from rich.text import Text

from dflashctl.agent.common.messages import GitState, ReleaseChange, RolledBack
from dflashctl.agent.common.text import count, size
from dflashctl.operations.check import Checked
from dflashctl.operations.deploy import Deployed
from dflashctl.project.checks.faults import Fault
from dflashctl.views.console import err, first_lines, notice, plain, show

_MAX_PATHS = 20
_MAX_WARNINGS = 10
_MAX_LINE_LENGTH = 200


def deployed(result: Deployed) -> Text:
    release, files = result["release"], count(result["files"], "file")
    added, removed = len(result["added"]), len(result["removed"])
    changed = len(result["changed"]) - added
    counts = f"{files}, {added:,} added, {changed:,} changed, {removed:,} removed"
    if release == result["previous"]:
        summary = (
            f"release {release} is already current: {files}, {size(result['bytes_sent'])} sent"
        )
    elif result["dry_run"]:
        summary = f"would deploy release {release}: {counts}"
    else:
        summary = f"deployed release {release}: {counts}, {size(result['bytes_sent'])} sent"
    return Text("\n").join([*_paths(result, result["dry_run"]), Text(summary, "green")])


def checked(result: Checked) -> Text:
    text = f"no errors in {count(result['python_files'], 'Python file')}"
    text += f", of {count(result['files'], 'file')}"
    if result["warnings"]:
        return Text(f"{text}; {count(len(result['warnings']), 'warning')}", "yellow")
    return Text(text, "green")


def rolled_back(result: RolledBack, dry_run: bool) -> Text:
    release, previous = result["release"], result["previous"]
    origin = f" ({commit(result['git'])})" if result["git"] else ""
    summary = f"{'would roll' if dry_run else 'rolled'} back from {previous} to {release}{origin}"
    if release == previous:
        summary = f"release {release} is already current"
    elif not dry_run:
        summary += "; `dflashctl launch --same-args` runs it"
    return Text("\n").join([*_paths(result, dry_run), plain(summary, "green")])


def commit(git: GitState | None) -> str:
    """Describe a commit, as in `1a2b3c4 main, dirty`."""
    if not git:
        return ""
    text = " ".join(filter(None, [git["commit"][:7], git["branch"]]))
    return f"{text}, dirty" if git["dirty"] else text


def show_faults(found: list[Fault], every: bool = False) -> None:
    """Print the checks' errors or warnings on stderr: the first ten, unless `every` is set."""
    shown = found if every else found[:_MAX_WARNINGS]
    for one in shown:
        show(_fault(one), err)
    if rest := len(found) - len(shown):
        notice(f"and {count(rest, 'more warning')}: `dflashctl check` lists all")


def _paths(result: ReleaseChange, every: bool) -> list[Text]:
    new = set(result["added"])
    rows = [f"{'added' if path in new else 'changed':8} {path}" for path in result["changed"]]
    rows += [f"removed  {path}" for path in result["removed"]]
    return first_lines(rows, len(rows) if every else _MAX_PATHS)


def _fault(found: Fault) -> Text:
    text = plain(f"{found['file']}:{found['line']}: ", "bold")
    if found["severity"] == "warning":
        text += Text("warning: ", "yellow")
    text += plain(found["message"], "not bold")
    line, column = found["text"].replace("\t", " "), found["column"]
    if line.strip():
        text += plain(f"\n    {line[:_MAX_LINE_LENGTH]}", "not bold")
        if column and column <= min(len(line) + 1, _MAX_LINE_LENGTH):
            text += Text(f"\n    {' ' * cell_len(line[: column - 1])}^", "red")
    return text
