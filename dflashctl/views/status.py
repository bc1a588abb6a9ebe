"""A run's verdict, in one line or in full."""

from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.text import Text

from dflashctl.agent.common.messages import BAD_STATES, Finding, Metrics, RunStatus, State
from dflashctl.agent.common.status_text import (
    after_state,
    long_pause,
    metric_parts,
    progress_parts,
    startup_text,
)
from dflashctl.agent.common.text import count, shell_words, some
from dflashctl.agent.logs.finding_text import paragraphs
from dflashctl.agent.logs.progress.names import is_evaluation
from dflashctl.views.console import plain
from dflashctl.views.stacks import brief_stacks

if TYPE_CHECKING:
    from dflashctl.operations.diagnose import FileDiagnosis

_MAX_METRICS = 24
_REMOVED = "its folder and log were removed by `dflashctl rm`"
_STYLES = {"stopped": "bold", "queued": "bold yellow"} | dict.fromkeys(BAD_STATES, "bold red")


def state_text(state: State | None) -> Text:
    """Return a state's name in its colour. A plain log has no state unless a thread has died."""
    return Text(state or "no dead thread", _STYLES.get(state or "", "bold green"))


def headline(status: RunStatus, later: float = 0) -> Text:
    """Return a line such as `tl: running for 2m 5s, step 12/400`, `later` seconds from now."""
    name = plain(f"{status['tag'] or status['log']}: ")
    return Text.assemble(name, state_text(status["state"]), after_state(status, later))


def verdict(status: RunStatus) -> Text:
    return Text("\n").join([headline(status), *_members(status), *_explanation(status)])


def details(status: RunStatus) -> Text:
    paths = {"folder": status["dir"], "log": status["log"]}
    facts = {
        "run": (status["run"] or "").partition("-")[0],
        "owner": status["owner"],
        "stopped": status["stopped_by"] and f"by {status['stopped_by']}",
        "job": status["job"],
        "command": launch_text("command", status["command"]),
        "args": launch_text("args", status["args"]),
        "env": launch_text("variables", status["variables"]),
        "GPUs": launch_text("gpu_ids", status["gpu_ids"]),
        "release": status["release"],
        "session": status["session"],
        **({"files": _REMOVED} if status.get("removed") else paths),
        "start-up": startup_text(status),
        "metrics": metrics_text(status["metrics"]),
    }
    facts = {name: text for name, text in facts.items() if text}
    rows = [Text(f"  {name:8} ", "dim") + plain(str(v), "not dim") for name, v in facts.items()]
    return Text("\n").join([headline(status), *rows, *_members(status), *_explanation(status)])


def launch_text(key: str, value: Any) -> str:
    """Return a status's `command`, `args`, `variables`, `gpu_ids` or the like on one line."""
    if key == "variables":
        return shell_words([f"{name}={text}" for name, text in value.items()])
    if key == "gpu_ids":
        return ",".join(map(str, value or ()))
    return shell_words(value) if key == "args" else (value or "").strip().replace("\n", "\\n")


def diagnosis(status: RunStatus) -> Text:
    """Return the verdict. With no finding, it says whether the run is known to be well."""
    starting = status["startup"] and not status["startup"]["finished"]
    if status["findings"]:
        return verdict(status)
    if status["state"] == "running" and (starting or long_pause(status)):
        return verdict(status) + "\nno error so far; `dflashctl stacks` shows what it is doing"
    return verdict(status) + "\nnothing is wrong"


def metrics_text(metrics: Metrics) -> str:
    """Return the last values. Of too many, losses and an evaluation's results come first."""
    names = list(metrics)
    if len(names) > _MAX_METRICS:
        names.sort(key=lambda name: "loss" not in name.lower() and not is_evaluation(name))
    return some(metric_parts({name: metrics[name] for name in names}), _MAX_METRICS)


def file_verdict(result: "FileDiagnosis") -> Text:
    parts = [count(result["lines"], "line"), *progress_parts(result["progress"])]
    if result["lines"] and len(parts) == 1:
        parts.append("no progress was read")
    calm = Text("no failure found", "green") if result["lines"] else Text("it is empty", "yellow")
    rows = finding_lines(result["findings"]) or [calm]
    if result["metrics"]:
        rows.insert(0, plain(f"  {metrics_text(result['metrics'])}", "dim"))
    return Text("\n").join([plain(f"{result['file']}: {', '.join(parts)}"), *rows])


def finding_lines(findings: list[Finding], host: str = "") -> list[Text]:
    rows = []
    for found in findings:
        if found["id"] == "waiting":  # a launch that waits its turn is no cause for a warning
            rows += [plain(host + found["message"]), plain(f"  {found['advice']}", "cyan")]
    folded = paragraphs([found for found in findings if found["id"] != "waiting"])
    for number, (severity, title, message, advice) in enumerate(folded, 1):
        label = (f"{severity}: ", "red" if severity == "error" else "yellow")
        rows.append(Text.assemble(label, plain(host + title, "bold"), plain(message)))
        if number == len(folded) or folded[number].advice != advice:
            rows.append(plain(f"  {advice}", "cyan"))
    return rows


def _members(status: Mapping[str, Any]) -> list[Text]:
    """Return a line for each member of a group, and one for the member that failed first."""
    rows = []
    for member in status.get("members", ()):
        row = plain(f"  on {member['host']}: ")
        if "error" in member:
            rows.append(Text.assemble(row, ("no answer", "bold red")))
        else:
            rows.append(Text.assemble(row, state_text(member["state"]), after_state(member)))
    if blamed := status.get("blamed"):
        rank = "" if blamed["rank"] is None else f", rank {blamed['rank']}"
        rows.append(plain(f"the first to fail: {blamed['host']}{rank}", "bold red"))
    return rows


def _explanation(status: RunStatus) -> list[Text]:
    rows = []
    for host, found in groupby(status["findings"], lambda one: one.get("host")):
        rows += finding_lines(list(found), f"{host}: " if host else "")
    return [*rows, *brief_stacks(status["stacks"])]
