"""The result of `push`."""

from typing import Any, cast

import yaml
from rich.text import Text

from dflashctl.agent.common.text import count, size, some
from dflashctl.operations.push import Pushed
from dflashctl.views.console import first_lines, plain

_MAX_PATHS = 10
_ADVICE = "keep that out of git, and add to hosts.yaml:"


def pushed(result: Pushed) -> Text:
    if members := cast(dict[str, Any], result).get("members"):
        lines = [line for one in members for line in (plain(f"{one['host']}:", "bold"), _one(one))]
        return Text("\n").join(lines)
    return _one(result)


def _one(result: Pushed) -> Text:
    sent, skipped, replaced = result["sent"], result["skipped"], set(result["replaced"])
    rows = first_lines([f"replaced  {path}" for path in result["replaced"]], _MAX_PATHS)
    rows += first_lines([f"sent      {path}" for path in sent if path not in replaced], _MAX_PATHS)
    summary = f"pushed {count(len(sent), 'file')}, {size(result['bytes_sent'])}"
    summary += f", into {result['to']}" + (f"; {len(skipped):,} already there" if skipped else "")
    rows.append(plain(summary, "green"))
    if result["linked"]:
        rows.append(plain(f"through `links`, each job reads {some(result['linked'])}"))
    if links := result["links_to_add"]:
        entry = yaml.safe_dump(links, default_flow_style=True, width=1 << 20, allow_unicode=True)
        rows.append(plain(f"for each job to read {some(list(links))}, {_ADVICE}"))
        rows.append(plain(f"  links: {entry.strip()}"))
    return Text("\n").join(rows)
