"""A run's verdict, in one line or in full."""

from rich.text import Text

from dflashctl.agent.messages import BAD_STATES, Finding, Progress, RunStatus
from dflashctl.agent.text import duration
from dflashctl.views.console import plain


def headline(status: RunStatus, later: float = 0) -> Text:
    """Such as `tl: running for 2m 5s, step 12/400, loss 5.1234`, `later` seconds on."""
    state, seconds = status["state"], status["seconds"]
    style = "bold red" if state in BAD_STATES else "bold" if state == "stopped" else "bold green"
    text = plain(f"{status['tag'] or status['log']}: ") + Text(state or "no dead thread", style)
    if state == "failed" and status["exit_code"] is not None:
        text += f" with exit code {status['exit_code']}"
    if seconds is not None:
        text += f" {'for' if state == 'running' else 'after'} {duration(seconds + later)}"
    return text + "".join(f", {part}" for part in _progress(status["progress"]))


def verdict(status: RunStatus) -> Text:
    return Text("\n").join([headline(status), *_findings(status["findings"])])


def details(status: RunStatus) -> Text:
    facts = {
        "release": status["release"],
        "session": status["session"],
        "folder": status["dir"],
        "log": status["log"],
    }
    rows = [Text(f"  {name:8} ", "dim") + plain(str(v), "not dim") for name, v in facts.items()]
    return Text("\n").join([headline(status), *rows, *_findings(status["findings"])])


def _progress(progress: Progress) -> list[str]:
    step, total = progress["step"], progress["total_steps"]
    parts = []
    if step is not None:
        parts.append(f"step {step}/{total}" if total else f"step {step}")
    if progress["loss"] is not None:
        parts.append(f"loss {progress['loss']:g}")
    if progress["tokens_per_s"] is not None:
        parts.append(f"{progress['tokens_per_s']:,.0f} tok/s")
    return parts


def _findings(findings: list[Finding]) -> list[Text]:
    rows = []
    for number, finding in enumerate(findings, 1):
        thread = f"thread {finding['thread']} died: " if finding["thread"] else ""
        line = f" (log line {finding['line']})" if finding["line"] else ""
        label = (f"{finding['severity']}: ", "red" if finding["severity"] == "error" else "yellow")
        rows.append(Text.assemble(label, plain(thread + finding["message"] + line)))
        if number == len(findings) or findings[number]["advice"] != finding["advice"]:
            rows.append(plain(f"  {finding['advice']}"))
    return rows
