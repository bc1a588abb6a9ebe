"""What `rm` is about to delete, and what it has deleted."""

from rich.text import Text

from dflashctl.agent.common.text import count, size, some
from dflashctl.operations.rm import Removed
from dflashctl.views.console import can_prompt, err, first_lines, plain, show
from dflashctl.views.prompts import agree

_MAX_LINES = 20


def confirm_removal(plan: Removed) -> bool:
    """Show the tags and ask. Return False if there is no terminal."""
    show(_listing(plan), err)
    return can_prompt() and agree(f"Delete the outputs and logs of {_amount(plan)}?")


def removed(result: Removed) -> Text:
    if not result["tags"]:
        return Text("\n").join([Text("nothing to remove"), *_kept(result)])
    if result["dry_run"]:
        return Text("\n").join([_listing(result), Text(f"would remove {_amount(result)}")])
    names = some([one["tag"] for one in result["tags"]])
    return Text("\n").join([plain(f"removed {_amount(result)}: {names}"), *_kept(result)])


def _listing(plan: Removed) -> Text:
    largest = sorted(plan["tags"], key=lambda one: -one["bytes"])
    lines = [f"{size(one['bytes']):>8}  {one['tag']}" for one in largest]
    return Text("\n").join([*first_lines(lines, _MAX_LINES), *_kept(plan)])


def _kept(plan: Removed) -> list[Text]:
    return [plain(f"keeping {some(plan['kept'])}", "green")] if plan["kept"] else []


def _amount(plan: Removed) -> str:
    return f"{count(len(plan['tags']), 'tag')} ({size(plan['bytes'])})"
