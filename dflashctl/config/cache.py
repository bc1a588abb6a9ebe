"""What the laptop remembers between commands, in the user's cache folder."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dflashctl.agent.common.files import replacing
from dflashctl.head_start import cache_folder


class JsonCache:
    """A dict that is saved between commands. A cache that cannot be read or written is ignored."""

    def __init__(self, *about: object) -> None:
        key = hashlib.sha256(ascii(about).encode()).hexdigest()[:16]
        self._path = Path(cache_folder(), f"{key}.json")
        self._changed = False
        self.known: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self.known = dict(json.loads(self._path.read_bytes()))

    def __enter__(self) -> "JsonCache":
        return self

    def __exit__(self, *_: object) -> None:
        if self._changed:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._path) as file:
                    file.write(json.dumps(self.known).encode())

    def note(self, key: str, value: object) -> None:
        self._changed |= self.known.get(key) != value
        self.known[key] = value
