"""Put a host's questions to the user, and send the request again with the answers."""

from collections.abc import Callable
from typing import TypeVar

from dflashctl.agent.common.errors import NeedsConfirmation
from dflashctl.agent.common.requests import Consent

T = TypeVar("T")


def confirmed(send: Callable[[], T], consent: Consent, confirm: Callable[[str], bool]) -> T:
    """Call `send` again after each question that the user agrees to. It must send `consent`."""
    while True:
        try:
            return send()
        except NeedsConfirmation as asked:
            if not confirm(asked.message):
                raise
            consent["confirmed"].append(asked.question)
