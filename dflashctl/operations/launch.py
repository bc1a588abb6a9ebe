"""`launch`: name the release, then have the host replace the old run with a new one."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dflashctl.agent.errors import DflashctlError, NeedsConfirmation, UsageError
from dflashctl.agent.manifest import changed_paths, release_id
from dflashctl.agent.messages import (
    CurrentRelease,
    LaunchDefaults,
    LaunchRequest,
    LaunchResult,
    ReleaseQuery,
    RunQuery,
    RunStatus,
)
from dflashctl.agent.text import duration, some
from dflashctl.config.variables import expand, secrets_in
from dflashctl.host.connection import Host
from dflashctl.operations.deploy import Deployed, deploy
from dflashctl.operations.masking import Mask
from dflashctl.project.scan import scan


@dataclass(frozen=True)
class LaunchOptions:
    tag: str | None = None
    args: Sequence[str] = ()
    session: str | None = None
    gpus: list[int] | None = None
    deploy: bool = False
    wait: bool = False
    fresh: bool = False
    now: bool = False
    keep_cache: bool = False
    force: bool = False


def launch(
    host: Host,
    options: LaunchOptions,
    confirm: Callable[[str], bool],
    on_deploy: Callable[[Deployed], None],
    on_status: Callable[[RunStatus], None],
) -> LaunchResult:
    request = _request(host, options)
    if options.deploy:
        deployed = deploy(host)
        on_deploy(deployed)
        request["release"] = deployed["release"]
    else:
        request["release"] = _announce_release(host)
    if options.tag is None or options.session is None:
        _keep_place(host, options, request)

    mask = Mask(host.config)

    def on_event(_: str, status: Any) -> None:
        on_status(mask.status(status))

    while True:
        try:
            result: LaunchResult = host.request("launch", request, on_event)
        except NeedsConfirmation as question:
            if not confirm(question.message):
                raise
            request["confirmed"].append(question.message)
        else:
            mask.status(result["status"])
            return {**result, "tail": mask.lines(result["tail"])}


def _request(host: Host, options: LaunchOptions) -> LaunchRequest:
    """All that can be settled without a connection. The release comes later."""
    settings = host.config.settings
    if not settings.command and not options.args:
        raise UsageError(
            f"the host {host.config.name} has no `command`",
            "add one to hosts.yaml, or give it here: dflashctl launch --tag T -- python train.py",
        )
    return {
        "release": "",
        "tag": options.tag or "",
        "session": options.session or settings.session,
        "command": settings.command or shlex.join(options.args),
        "args": list(options.args) if settings.command else [],
        "python": host.config.python,
        "env": {name: expand(value, f"`env` {name}") for name, value in settings.env.items()},
        "secrets": secrets_in(settings.env.values()),
        "gpus": options.gpus,
        "links": settings.links,
        "copy_to": settings.copy_to,
        "clear": settings.clear,
        "stop_timeout": settings.stop_timeout,
        "policy": {
            "host": host.config.name,
            "stall_after": settings.stall_after,
            "progress_pattern": settings.progress_pattern,
            "restarts": settings.restarts,
            "on_unhealthy": settings.on_unhealthy or ("restart" if settings.restarts else "keep"),
            "notify": settings.notify,
            "python_hook": settings.python_hook,
        },
        "now": options.now,
        "keep_cache": options.keep_cache,
        "fresh": options.fresh,
        "force": options.force,
        "confirmed": [],
        "wait": options.wait,
    }


def _keep_place(host: Host, options: LaunchOptions, request: LaunchRequest) -> None:
    """A relaunch of a job at the side stays there, rather than replace the main job too."""
    earlier: LaunchDefaults | None = host.request("launch_defaults", RunQuery(tag=options.tag))
    if earlier and (options.tag is None or earlier["session"] != request["session"]):
        request["tag"] = earlier["tag"]
        request["session"] = options.session or earlier["session"]
        request["gpus"] = options.gpus or earlier["gpus"]
        gpus = f", on GPUs {','.join(map(str, request['gpus']))}" if request["gpus"] else ""
        host.notice(f"launching {request['tag']} again in session {request['session']}{gpus}")


def _announce_release(host: Host) -> str:
    try:
        local = scan(host.config).files
    except DflashctlError as error:
        local = None
        host.notice(f"cannot compare the release with the local files: {error.message}")
    query = ReleaseQuery(known=release_id(local) if local else None)
    current: CurrentRelease = host.request("current_release", query)
    host.notice(f"release {current['release']}, deployed {duration(current['age'])} ago")
    if local and (files := current["files"]) is not None:
        differing = sorted({*changed_paths(files, local), *changed_paths(local, files)})
        host.notice(f"local files differ from it: {some(differing)} (--deploy sends them)")
    return current["release"]
