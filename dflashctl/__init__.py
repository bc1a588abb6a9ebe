"""Deploy, launch and watch training jobs on GPU hosts and in Proxmox containers.

Start with `connect`, which docs/api.md describes.
"""

from typing import TYPE_CHECKING

from dflashctl.agent.common.errors import CheckFailed, DflashctlError, HostError, UsageError

if TYPE_CHECKING:
    from dflashctl.api import Client, connect

__all__ = ["CheckFailed", "Client", "DflashctlError", "HostError", "UsageError", "connect"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """Import the API on first use, which keeps `--help` fast."""
    if name in ("Client", "connect"):
        from dflashctl import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
