"""`resume`: have the host start again what it has lost, with the laptop's secrets."""

from dflashctl.agent.common import requests
from dflashctl.agent.common.requests import ResumeRequest, ResumeResult
from dflashctl.agent.common.text import some
from dflashctl.config.variables import pass_secrets
from dflashctl.host.connection import Host
from dflashctl.operations.launch import LaunchOptions, launch_request


def resume(host: Host, patterns: list[str]) -> ResumeResult:
    lost = host.request(requests.LOST_LAUNCHES, patterns)
    names = {n for spec in lost for n, value in spec.get("variables", {}).items() if value is None}
    if variables := pass_secrets(host.config.root, sorted(names)):
        host.notice(f"passing {some(list(variables))} from your shell, as --env did")
    settings = launch_request(host, repeating(""))
    request = ResumeRequest(patterns=patterns, settings=settings, variables=variables)
    return host.request(requests.RESUME, request)


def repeating(run: str) -> LaunchOptions:
    """Return the options of `launch --after --from RUN`."""
    return LaunchOptions(
        tag=None,
        args=(),
        session=None,
        gpus=None,
        deploy=False,
        from_run=run,
        flags=requests.LaunchFlags(
            now=False, keep_cache=False, fresh=False, force=False, wait=False, after=True
        ),
        confirm=lambda _: True,  # it stops no run, and another person's tag was named
        on_deploy=lambda _: None,
        on_status=lambda _: None,
    )
