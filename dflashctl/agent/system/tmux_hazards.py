"""Tell whether a user's tmux settings could end or rename a session that holds a run.

Options of a session are no hazard, since a run's session sets its own. What a script does cannot
be known: a plugin that restores sessions, for one, kills the only pane of a new server.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from ..common.files import read_text

# tmux takes any unambiguous prefix of a command's or an option's name.
_HAZARD = re.compile(
    r"""(?:^|[\s;{'"])(?:
        exit-u[\w-]*(?![\w-]|\s+off)
        | (?:kill|respawn|unlink|rename-s|new-s|send|run-|if-|source)[\w-]*
        | (?:rename|new|run|if|attach)(?![\w-])
    ) | (?:hook|\])\s.*(?:destroy-u|remain-on)""",
    re.VERBOSE,
)
# Comments, key bindings and the texts and styles of options act on no session by themselves.
_HARMLESS = re.compile(r"\s*(?:[#%]|(?:un)?bind|set(?!-h)(?!.*(?:;|exit-u|\]\s)))")


def in_config_files(env: Mapping[str, str]) -> str | None:
    """Return the first hazard in the files that a new server would read, as `FILE:LINE`."""
    home = Path(env["HOME"])
    folders = [Path(env.get("XDG_CONFIG_HOME") or home / ".config"), home / ".config"]
    for path in (
        Path("/etc/tmux.conf"),
        home / ".tmux.conf",
        *(f / "tmux/tmux.conf" for f in folders),
    ):
        continued = harmless = False
        for number, line in enumerate(read_text(path).splitlines(), 1):
            harmless = harmless if continued else bool(_HARMLESS.match(line))
            continued = line.endswith("\\")
            if not harmless and _HAZARD.search(line):
                return f"{path}:{number}"
    return None


def in_settings(shown: str) -> str | None:
    """Return the name of the first hazard among the options and hooks that a server shows."""
    for line in shown.splitlines():
        setting = re.match(r"([\w-]+)\[\d+\] |(exit-unattached) ", line)
        if setting and _HAZARD.search(line):
            return setting[1] or setting[2]
    return None
