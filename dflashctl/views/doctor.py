"""The checks of `doctor`, and their summary."""

from rich.text import Text

from dflashctl.agent.common.text import count
from dflashctl.operations.doctor.checklist import CHECK_IDS, Check, DoctorReport
from dflashctl.views.console import plain

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red", "skipped": "dim"}
_STATE_WIDTH = max(map(len, _STYLES)) + 2
_ID_WIDTH = max(map(len, CHECK_IDS)) + 2
_INDENT = "\n" + " " * (_STATE_WIDTH + _ID_WIDTH)


def check_lines(check: Check) -> Text:
    state = check["state"]
    text = Text.assemble((state.ljust(_STATE_WIDTH), _STYLES[state]))
    line = check["id"].ljust(_ID_WIDTH) + check["message"].replace("\n", _INDENT)
    text += plain(line, "dim" if state == "skipped" else "")
    if check["fix"]:
        text += plain(f"{_INDENT}fix: " + check["fix"].replace("\n", f"{_INDENT}     "), "cyan")
    return text


def summary(report: DoctorReport) -> Text:
    states = [check["state"] for check in report["checks"]]
    counts = [
        count(states.count(state), state) for state in ("error", "warning") if state in states
    ]
    text = "the host is ready" if report["fit"] else "the host is not ready"
    text += f": {', '.join(counts)}" if counts else ""
    return Text(text, "green" if report["fit"] else "bold red")


def doctor_report(report: DoctorReport) -> Text:
    return Text("\n").join([*map(check_lines, report["checks"]), summary(report)])
