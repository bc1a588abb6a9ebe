"""What `resume` has started, and what it has left."""

from rich.text import Text

from dflashctl.agent.common.requests import ResumeResult
from dflashctl.agent.common.text import some
from dflashctl.views.console import plain
from dflashctl.views.status import headline, verdict


def resumed(result: ResumeResult) -> Text:
    rows = [
        headline(status) if status["state"] in ("running", "queued") else verdict(status)
        for status in result["resumed"]
    ]
    for one in result["not_resumed"]:
        state = ("not resumed: ", "bold red")
        rows.append(Text.assemble(plain(f"{one['tag']}: "), state, plain(one["reason"])))
        rows += [plain(f"  {one['hint']}", "cyan")] if one["hint"] else []
    rows = rows or [Text("nothing to resume")]
    if older := result["older"]:
        rows.append(
            plain(
                f"lost, but another person's or not by the last shutdown: {some(older, 10)}",
                "yellow",
            )
        )
        rows.append(plain(f"  name what you want, as in: dflashctl resume {older[0]}", "cyan"))
    return Text("\n").join(rows)
