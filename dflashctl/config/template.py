"""The text of a new hosts.yaml."""

import re
import sys
from collections.abc import Sequence

import yaml

from dflashctl.config.schema import SCHEMA_FILE
from dflashctl.config.settings import Settings

_COMMENTS = {
    "ssh": "[user@]host[:port], or an alias from your ssh config",
    "ssh_config": "in place of ~/.ssh/config",
    "container": "its Proxmox id",
    "sudo": "run pct through sudo",
    "python": "the job's interpreter; `dflashctl setup` makes it",
}
_PLAIN = re.compile(r"(~/|[\w./])[\w./@=+ -]*(?<! )", re.ASCII)
_MAX_WIDTH = 40


def hosts_yaml(name: str, settings: Settings, files: Sequence[str] = ()) -> str:
    own = {
        f"    {key}: {_scalar(value)}": comment
        for key, comment in _COMMENTS.items()
        if (value := getattr(settings, key))
    }
    width = min(max(map(len, own), default=0), _MAX_WIDTH)
    here = "" if settings.ssh or settings.container else "  # no ssh or container: this machine"
    listed = ", ".join(map(_scalar, files))
    lines = [
        f"# yaml-language-server: $schema=./{SCHEMA_FILE.name}",
        "# Where jobs run, and what they run. A setting up here holds for every host.",
        "",
        "# A bash command line, run in the tag's folder on the host.",
        f"command: {_scalar(settings.command)}"
        if settings.command
        else "# command: python train.py",
        "",
        "# What `deploy` sends. Without it, all that git does not ignore.",
        f"files: [{listed}]" if files else "# files: [src/, train.py]",
        "",
        "# Variables for the job. ${NAME} comes from your shell at launch, and is kept secret.",
        "# env:",
        "#   HF_TOKEN: ${HF_TOKEN:-}",
        "",
        "hosts:",
        f"  {_scalar(name)}:{here}",
        *(f"{line.ljust(width)}  # {comment}" for line, comment in own.items()),
    ]
    return "\n".join(lines) + "\n"


def _scalar(value: object) -> str:
    """On one line, and in quotes unless any YAML reader takes it as this very text."""
    if not isinstance(value, str):
        return str(value).lower()
    if (
        _PLAIN.fullmatch(value)
        and not value[0].isdigit()
        and yaml.safe_load(f"[{value}]") == [value]
    ):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip()
