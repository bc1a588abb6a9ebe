"""Thread stacks, innermost frame first. Threads with the same stack are shown together."""

import re
import time

from rich.text import Text

from dflashctl.agent.common.messages import Frame, ProcessStacks, StacksReport, ThreadStack
from dflashctl.agent.common.text import count, some
from dflashctl.views.console import plain

_LIBRARY = re.compile(r".*/(?:site-packages|dist-packages|lib/python3[\w.]*)/|(?=<frozen )")
_TAG_FOLDER = re.compile(r".*/runs/[^/]+/")
_BRIEF_GROUPS = 8
_BRIEF_OWN_FRAMES = 2
_SHELLS = ("bash", "sh", "dash")


def full_stacks(report: StacksReport) -> Text:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(report["taken"]))
    rows = [plain(f"{report['tag']}: stacks {'saved' if report['saved'] else 'taken'} at {when}")]
    for process in report["processes"]:
        about = f" (pid {process['pid']}, {count(len(process['threads']), 'thread')})"
        rows.append(Text.assemble("\n", plain(process["command"], "bold"), (about, "dim")))
        for names, thread in _folded([process]):
            rows += [_heading(names, thread), *map(_frame, thread["frames"])]
        if process["source"] == "kernel" and process["command"].startswith("python"):
            rows.append(plain("  for its Python frames, on the host: pip install py-spy", "cyan"))
    return Text("\n").join(rows)


def brief_stacks(processes: list[ProcessStacks]) -> list[Text]:
    """Summarize a stall's stacks: where each thread is, and the job's code that led there."""
    telling = [process for process in processes if process["source"] != "kernel"]
    groups = _folded(telling or [p for p in processes if not p["command"].startswith(_SHELLS)])
    groups.sort(key=lambda group: not any(map(_is_own, group[1]["frames"])))
    rows = [Text("its threads, when it stalled:")] if groups else []
    for names, thread in groups[:_BRIEF_GROUPS]:
        innermost, outer = thread["frames"][:1], thread["frames"][1:]
        own = list(filter(_is_own, outer))[:_BRIEF_OWN_FRAMES]
        rows += [_heading(names, thread), *map(_frame, innermost + own)]
    if len(groups) > _BRIEF_GROUPS:
        rows.append(plain("  and more: dflashctl stacks --saved", "cyan"))
    return rows


def _folded(processes: list[ProcessStacks]) -> list[tuple[list[str], ThreadStack]]:
    groups: dict[str, tuple[list[str], ThreadStack]] = {}
    for process in processes:
        for thread in process["threads"]:
            pid = f" of pid {process['pid']}" if len(processes) > 1 else ""
            names, _ = groups.setdefault(repr((thread["state"], thread["frames"])), ([], thread))
            names.append(thread["name"] + pid)
    return list(groups.values())


def _heading(names: list[str], thread: ThreadStack) -> Text:
    state = f" ({thread['state']})" if thread["state"] else ""
    return Text.assemble("  ", plain(some(names, 8), "bold"), (state, "dim"))


def _is_own(frame: Frame) -> bool:
    return not _LIBRARY.match(frame["file"])


def _frame(frame: Frame) -> Text:
    file = _TAG_FOLDER.sub("", _LIBRARY.sub("", frame["file"], 1), 1)
    place = f"{file}:{frame['line']}" if frame["line"] else file
    code = f": {frame['code']}" if frame["code"] else ""
    return plain(f"    {place} in {frame['function']}{code}", "" if _is_own(frame) else "dim")
