"""Hide the laptop's secrets in whatever comes out of a job's log."""

from typing import TypeVar

from dflashctl.agent.common.messages import RunStatus
from dflashctl.agent.common.text import redact
from dflashctl.config.load import HostConfig
from dflashctl.config.variables import secrets_in

Status = TypeVar("Status", bound=RunStatus)


class Mask:
    def __init__(self, config: HostConfig) -> None:
        self._secrets = secrets_in(config.settings.env.values())

    def lines(self, lines: list[str]) -> list[str]:
        if not (lines and self._secrets):
            return lines
        return redact("\n".join(lines), self._secrets).split("\n")

    def status(self, status: Status) -> Status:
        for finding in status["findings"]:
            finding["message"] = self.text(finding["message"])
        return status

    def text(self, text: str) -> str:
        return redact(text, self._secrets)
