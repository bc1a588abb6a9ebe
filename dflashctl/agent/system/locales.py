"""Replace the locales that ssh or pct brought along, and that this host lacks."""

from __future__ import annotations

import locale
from collections.abc import Collection
from functools import cache

_CATEGORIES = {
    *("LC_ADDRESS", "LC_COLLATE", "LC_CTYPE", "LC_IDENTIFICATION", "LC_MEASUREMENT"),
    *("LC_MESSAGES", "LC_MONETARY", "LC_NAME", "LC_NUMERIC", "LC_PAPER", "LC_TELEPHONE", "LC_TIME"),
}
_VARIABLES = {"LANG", "LC_ALL", *_CATEGORIES}


def with_usable_locale(env: dict[str, str], chosen: Collection[str] = ()) -> dict[str, str]:
    """Return `env` with locales that exist, and none that outranks a variable in `chosen`."""
    utf8 = next(filter(_exists, ("C.UTF-8", "en_US.UTF-8")), "C")
    given = {name: env[name] for name in _VARIABLES if env.get(name)}
    usable = {name: value if _exists(value) else utf8 for name, value in given.items()}
    if "LANG" in chosen:
        usable = {}
    elif "LC_ALL" in given and (not _exists(given["LC_ALL"]) or _CATEGORIES.intersection(chosen)):
        usable = {"LANG": usable["LC_ALL"]}
    language = usable.setdefault("LANG", utf8)
    # Drop what only repeats LANG, such as the LC_CTYPE that Python sets when it finds no locale.
    needed = {n: value for n, value in usable.items() if n not in _CATEGORIES or value != language}
    return {**{name: value for name, value in env.items() if name not in _VARIABLES}, **needed}


@cache
def _exists(name: str) -> bool:
    before = locale.setlocale(locale.LC_ALL)
    try:
        locale.setlocale(locale.LC_ALL, name)
    except (locale.Error, ValueError):
        return False
    locale.setlocale(locale.LC_ALL, before)
    return True
