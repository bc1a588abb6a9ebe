"""docs/failures.md, from the table: `python -m dflashctl.views.failures_page >docs/failures.md`."""

from collections.abc import Iterable

from dflashctl.agent.logs import failures
from dflashctl.agent.logs.failures import Failure

_RESTART = {"no": "no", "yes": "yes", "once": "once", "freed": "once it is free"}
_PAGE = """\
# Failures

Every `id` that a finding can have. [Verdicts](verdicts.md) says when one counts.

This page is generated from the table in `dflashctl/agent/logs/failures.py`. To add a failure or a
wording, edit that table and run `python -m dflashctl.views.failures_page >docs/failures.md`.
The wordings are those of the libraries and of public bug reports; the causes and next steps are
model-labelled.

## In the log

{in_the_log}

## On the host

{on_the_host}

## Wordings

Letter case does not matter. `...` is a gap, and `^` and `$` are the ends of a line.

| id | any of |
| --- | --- |
{wordings}

| other wordings | any of |
| --- | --- |
| Only reports another process's death, so it is shown when nothing else is | {echoes} |
| Makes the error that follows harmless | {before} |
| Makes the error just before it harmless | {after} |
"""


def page() -> str:
    worded = [failure for failure in failures.IN_THE_LOG if failure.signatures]
    return _PAGE.format(
        in_the_log=_table(failures.IN_THE_LOG),
        on_the_host=_table(failures.ON_THE_HOST),
        signatures="\n".join(f"| `{one.id}` | {_quoted(one.signatures)} |" for one in worded),
        echoes=_quoted(failures.SECONDARY_ERRORS),
        before=_quoted(failures.HARMLESS_IF_BEFORE),
        after=_quoted(failures.HARMLESS_IF_AFTER),
    )


def _table(rows: Iterable[Failure]) -> str:
    lines = ["| id | meaning | next step | restarted |", "| --- | --- | --- | --- |"]
    for one in rows:
        warning = one.role == "warning"
        name, restart = f"`{one.id}`{' (warning)' * warning}", _RESTART[one.restart] * (not warning)
        lines.append(f"| {name} | {one.meaning} | {one.advice} | {restart} |")
    return "\n".join(lines)


def _quoted(signatures: Iterable[str]) -> str:
    return ", ".join(f"`` {text} ``" if "`" in text else f"`{text}`" for text in signatures)


if __name__ == "__main__":
    print(page(), end="")
