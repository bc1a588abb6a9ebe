"""The text of a new hosts.yaml."""

import re
import sys
from collections.abc import Sequence

import yaml

from dflashctl.config.schema import SCHEMA_FILE, descriptions
from dflashctl.config.settings import Settings

_HOST_KEYS = ("ssh", "ssh_config", "container", "sudo", "python", "workspace", "session")
_PLAIN = re.compile(r"(~/|[\w./])[\w./@=+ -]*(?<! )", re.ASCII)


def hosts_yaml(name: str, settings: Settings, files: Sequence[str] = ()) -> str:
    about = descriptions()
    command = (
        f"command: {_scalar(settings.command)}"
        if settings.command
        else "# command: python train.py"
    )
    listed = f"files: [{', '.join(map(_scalar, files))}]" if files else "# files: [src/, train.py]"
    here = "" if settings.ssh or settings.container else "  # no ssh or container: this machine"
    lines = [
        f"# yaml-language-server: $schema=./{SCHEMA_FILE.name}",
        "# Where jobs run, and what they run. A setting at this level applies to every host.",
        *("", f"# {about['command']}", command),
        *(
            ("", f"# {about['smoke']}", f"smoke: {_scalar(settings.smoke)}")
            if settings.smoke
            else ()
        ),
        *("", f"# {about['files']}", listed),
        *("", f"# {about['env']}", "# env:", "#   HF_TOKEN: ${HF_TOKEN:-}"),
        *("", f"# {about['protect_runs'].partition('. ')[0]}.", "protect_runs: true"),
        *("", "hosts:", f"  {_scalar(name)}:{here}"),
    ]
    for key in _HOST_KEYS:
        if (value := getattr(settings, key)) != Settings.model_fields[key].default:
            lines += [f"    # {about[key].partition('. ')[0]}.", f"    {key}: {_scalar(value)}"]
    return "\n".join(lines) + "\n"


def _scalar(value: object) -> str:
    """Write a value on one line, quoted unless every YAML reader reads it back unchanged."""
    if not isinstance(value, str):
        return str(value).lower()
    if (
        _PLAIN.fullmatch(value)
        and not value[0].isdigit()
        and yaml.safe_load(f"[{value}]") == [value]
    ):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip()
