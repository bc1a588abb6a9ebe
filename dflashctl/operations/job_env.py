"""The job's interpreter and variables, with the laptop's environment read afresh."""

from dflashctl.agent.common.messages import JobEnv
from dflashctl.config.load import HostConfig
from dflashctl.config.variables import expand


def job_env(config: HostConfig) -> JobEnv:
    env = config.settings.env
    return {
        "python": config.python,
        "env": {name: expand(value, f"`env` {name}") for name, value in env.items()},
        "secrets": config.secrets,
    }
