"""Tell the agent what to mask. It masks before it cuts a text, which the laptop could not."""

from typing import Any

from dflashctl.agent.common.redaction import Masking
from dflashctl.agent.common.requests import Request
from dflashctl.config.load import HostConfig


def masking(config: HostConfig, request: Request[Any, Any]) -> Masking:
    env_file = config.settings.env_file
    return {"secrets": config.secrets, "env_file": env_file, "verbatim": request.verbatim}
