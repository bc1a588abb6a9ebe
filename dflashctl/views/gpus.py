"""The table of GPUs."""

from rich.console import Group, RenderableType
from rich.text import Text

from dflashctl.agent.common.messages import HELD_MIB, NEARLY_FULL, Gpu, GpuReport, OtherRun
from dflashctl.agent.common.status_text import progress_parts
from dflashctl.agent.common.text import duration
from dflashctl.views.console import out, plain, table

_UNKNOWN = "?"
# From this width, the processes get a column. Below it they get lines under the table.
_WIDE = 140


def gpu_report(report: GpuReport) -> RenderableType:
    warnings = _warnings(report)
    if not report["gpus"]:
        return Group(*(warnings or [Text("no NVIDIA GPU")]), *_others(report))
    wide = out.width >= _WIDE
    headings = ["GPU", "name", "memory (MiB)", "load", "temp", "power (W)", "processes"]
    rows = table(headings if wide else headings[:-1], ("GPU",), folding=("name", "processes"))
    below = []
    for gpu in report["gpus"]:
        processes = plain(_processes(gpu))
        rows.add_row(*_cells(gpu), *([processes] if wide else []))
        if processes and not wide:
            below.append(Text.assemble((f"GPU {gpu['index']}: ", "dim"), processes))
    return Group(rows, *below, *_others(report), *warnings)


def gpu_lines(report: GpuReport) -> list[Text]:
    """Return one line for each GPU, each run of others and each warning, for `top`."""
    gpus = [
        Text.assemble("GPU ", index, " ", name, "  mem ", memory, "  load ", load, "  ", heat)
        + Text.assemble("  ", power, " W")
        for index, name, memory, load, heat, power in map(_cells, report["gpus"])
    ]
    return gpus + _others(report) + _warnings(report)


def _others(report: GpuReport) -> list[Text]:
    label = ("also here: ", "magenta")
    return [Text.assemble(label, plain(_other(run, report))) for run in report.get("others", ())]


def _other(run: OtherRun, report: GpuReport) -> str:
    """Return a line such as `tl of bob@desk on GPU 1, in /workspace/b: running for 5m 2s`."""
    ids, gpus = run["gpu_ids"], ""
    if ids:
        gpus = f" on {'GPUs' if len(ids) > 1 else 'GPU'} {','.join(map(str, ids))}"
    elif ids is None and report["gpus"]:
        gpus = " on any GPU"
    if not run["progress"]:
        return f"a run of {run['user']}{gpus}"
    owner = f" of {run['owner']}" if run["owner"] else ""
    age = f" for {duration(run['seconds'] or 0)}" if run["state"] == "running" else ""
    state = ", ".join([f"{run['state']}{age}", *progress_parts(run["progress"])])
    return f"{run['tag']}{owner}{gpus}, in {run['workspace']}: {state}"


def _warnings(report: GpuReport) -> list[Text]:
    return [Text.assemble(("warning: ", "yellow"), plain(text)) for text in report["warnings"]]


def _cells(gpu: Gpu) -> list[Text]:
    used, total, load = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu["utilization"]
    share = used / total if used is not None and total else None
    colour = "red" if share and share >= NEARLY_FULL else "cyan"
    return [
        Text(str(gpu["index"])),
        plain((gpu["name"] or _UNKNOWN).removeprefix("NVIDIA ")),
        _bar(share, colour) + f" {_number(used):>6}/{_number(total)}",
        _bar(None if load is None else load / 100, "green") + f" {_number(load, '%'):>4}",
        Text(_number(gpu["temperature_c"], "C")),
        Text(f"{_number(gpu['power_w']):>3}/{_number(gpu['power_limit_w'])}"),
    ]


def _bar(share: float | None, colour: str) -> Text:
    width = 10 if out.width >= 100 else 6
    if share is None:
        return Text(" " * width)
    full, empty = "#-" if out.options.ascii_only else "█░"
    filled = round(min(share, 1) * width)
    return Text.assemble((full * filled, colour), (empty * (width - filled), "dim"))


def _number(value: float | None, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value:.0f}{unit}"


def _processes(gpu: Gpu) -> str:
    """List the GPU's visible processes, then nvidia-smi's, whose pids may be the host's."""
    memory = {process["pid"]: process["memory_used_mib"] for process in gpu["processes"]}
    parts = []
    for holder in gpu["holders"]:
        facts = [f"pid {holder['pid']}", *([f"tag {holder['tag']}"] if holder["tag"] else [])]
        if used := memory.pop(holder["pid"], None):
            facts.append(f"{used} MiB")
        parts.append(f"{holder['command']} ({', '.join(facts)})")
    for process in gpu["processes"]:
        if process["pid"] in memory:
            name = (process["name"] or "process").rpartition("/")[2]
            used_text = _number(process["memory_used_mib"], " MiB")
            parts.append(f"{name} (host pid {process['pid']}, {used_text})")
    if not parts and (gpu["memory_used_mib"] or 0) > HELD_MIB:
        return "none visible from here"
    return "; ".join(parts)
