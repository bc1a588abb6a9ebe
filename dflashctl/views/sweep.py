"""The trials that `sweep` has queued, or would queue."""

from rich.text import Text

from dflashctl.agent.common.text import count, shell_words
from dflashctl.operations.sweep import Swept
from dflashctl.views.console import first_lines, plain

_SHOWN = 12


def swept(result: Swept) -> Text:
    trials, release, name = result["trials"], result["release"], result["sweep"]
    width = max(len(trial["tag"]) for trial in trials)
    lines = [f"{trial['tag']:{width}}  {shell_words(trial['args'])}" for trial in trials]
    size = count(len(trials), "trial")
    if not release:
        return Text("\n").join([Text(f"would queue {size}:"), *first_lines(lines, len(lines))])
    return Text("\n").join(
        [
            Text(f"queued {size} on release {release}:"),
            *first_lines(lines, _SHOWN),
            plain(f"wait for them with: dflashctl wait '{name}-*'", "cyan"),
        ]
    )
