"""The name under which this person's runs, stops and releases are recorded."""

import getpass
import os
import socket
from contextlib import suppress

from dflashctl.agent.common.errors import UsageError

_VARIABLE = "DFLASHCTL_OWNER"
_MAX_LENGTH = 100


def owner_name() -> str:
    """Return `DFLASHCTL_OWNER`, or else `user@laptop`."""
    if name := os.environ.get(_VARIABLE, "").strip():
        if not name.isprintable() or len(name) > _MAX_LENGTH:
            raise UsageError(
                f"{_VARIABLE} is not a name of up to {_MAX_LENGTH} printable characters",
                "set it to a name such as alice@laptop, or unset it",
            )
        return name
    user = "unknown"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    # The domain is left out, since it changes with the network.
    return f"{user}@{socket.gethostname().partition('.')[0]}"
