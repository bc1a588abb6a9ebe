"""`launch`: pick the release, then have the host replace the old run with a new one."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DflashctlError, NeedsConfirmation, UsageError
from dflashctl.agent.common.hashing import release_id
from dflashctl.agent.common.manifest import changed_paths
from dflashctl.agent.common.messages import LaunchResult, RunSpec, RunStatus
from dflashctl.agent.common.requests import DefaultsQuery, LaunchFlags, LaunchRequest
from dflashctl.agent.common.text import duration, some
from dflashctl.config.variables import secrets_in
from dflashctl.host.connection import Host
from dflashctl.operations.deploy import Deployed, DeployOptions, deploy
from dflashctl.operations.job_env import job_env
from dflashctl.project.scan import scan

T = TypeVar("T")


@dataclass(frozen=True)
class LaunchOptions:
    tag: str | None
    args: Sequence[str]
    session: str | None
    gpus: list[int] | None
    deploy: bool
    from_run: str | None
    flags: LaunchFlags  # these go to the host unchanged
    confirm: Callable[[str], bool]
    on_deploy: Callable[[Deployed], None]
    on_status: Callable[[RunStatus], None]
    need_gpus: int | None = None
    smoke: bool = True

    def __post_init__(self) -> None:
        if self.from_run is not None and self.deploy:
            message = "--from reuses a run's release, and --deploy makes a new one"
            raise UsageError(message, "drop one of them")
        if self.need_gpus and (self.gpus or self.session):
            raise UsageError(
                "--need-gpus picks the GPUs and the session itself", "drop --gpus and --session"
            )
        if self.flags["after"] and (self.flags["now"] or self.flags["force"]):
            raise UsageError("--after stops nothing", "drop --now and --force, or --after")
        if self.flags["after"] and self.tag is None and self.from_run is None:
            raise UsageError("--after needs a tag", "such as: dflashctl launch --after --tag next")


def launch(host: Host, options: LaunchOptions) -> LaunchResult:
    request = launch_request(host, options)
    if options.from_run is not None:
        repeat(host, options, request, host.request(requests.PAST_RUN, options.from_run))
    else:
        if options.deploy:
            options.on_deploy(deployed := deploy(host, DeployOptions()))
        request["release"] = deployed["release"] if options.deploy else announce_release(host)
        keep_place(host, options, request)
    on_status = requests.STATUS_CHANGED.to(options.on_status)
    return confirmed(
        lambda: host.request(requests.LAUNCH, request, on_status), request, options.confirm
    )


def confirmed(send: Callable[[], T], request: LaunchRequest, confirm: Callable[[str], bool]) -> T:
    """Send the request again after each of the host's questions that the user agrees to."""
    while True:
        try:
            return send()
        except NeedsConfirmation as asked:
            if not confirm(asked.message):
                raise
            request["confirmed"].append(asked.question)


def launch_request(host: Host, options: LaunchOptions) -> LaunchRequest:
    """Build the request as far as possible without connecting. The release is set later."""
    settings = host.config.settings
    if not settings.command and not options.args and options.from_run is None:
        raise UsageError(
            f"the host {host.config.name} has no `command`",
            "add one to hosts.yaml, or give it here: dflashctl launch --tag T -- python train.py",
        )
    return {
        **job_env(host.config),
        **options.flags,
        "release": "",
        "tag": options.tag or "",
        "session": options.session or settings.session,
        "command": settings.command or shlex.join(options.args),
        "args": list(options.args) if settings.command else [],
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
        "confirmed": [],
        "member": None,
        "env_file": settings.env_file,
        "from_laptop": [name for name, value in settings.env.items() if secrets_in([value])],
        "on_reboot": settings.on_reboot,
        "resumed": None,
        "owner": None,
        "protect_runs": settings.protect_runs,
        "job": None,
        "variables": {},
        "need_gpus": options.need_gpus,
        "trial": None,
        "smoke": {"command": settings.smoke, "timeout": settings.smoke_timeout}
        if settings.smoke and options.smoke
        else None,
    }


def repeat(host: Host, options: LaunchOptions, request: LaunchRequest, spec: RunSpec) -> None:
    """Fill in the request with a past run's release, command, arguments, tag, session and GPUs."""
    request["release"], request["command"] = spec["release"], spec["command"]
    request["args"] = [*spec["args"], *options.args]
    request["tag"] = options.tag or spec["tag"]
    request["session"] = options.session or spec["session"]
    request["gpus"] = options.gpus or spec["gpus"]
    number = spec["id"].partition("-")[0]
    host.notice(
        f"repeating run {number} of {spec['tag']} in session {request['session']}: "
        f"release {spec['release']}, {spec['command']} {shlex.join(request['args'])}".rstrip()
    )


def keep_place(host: Host, options: LaunchOptions, request: LaunchRequest) -> None:
    """Relaunch a job in its earlier session and on its GPUs, so it replaces no other job."""
    if options.tag is not None and options.session is not None:
        return
    query = DefaultsQuery(tag=request["tag"] or None, live_only=options.tag is not None)
    earlier = host.request(requests.LAUNCH_DEFAULTS, query)
    if earlier and (options.tag is None or earlier["session"] != request["session"]):
        request["tag"] = earlier["tag"]
        request["session"] = options.session or earlier["session"]
        request["gpus"] = options.gpus or earlier["gpus"]
        gpus = f", on GPUs {','.join(map(str, request['gpus']))}" if request["gpus"] else ""
        host.notice(f"launching {request['tag']} again in session {request['session']}{gpus}")


def announce_release(host: Host) -> str:
    try:
        local = scan(host.config).files
    except DflashctlError as error:
        local = None
        host.notice(f"cannot compare the release with the local files: {error.message}")
    current = host.request(requests.CURRENT_RELEASE, release_id(local) if local else None)
    host.notice(f"release {current['release']}, deployed {duration(current['age'])} ago")
    if local and (files := current["files"]) is not None:
        differing = sorted({*changed_paths(files, local), *changed_paths(local, files)})
        host.notice(f"local files differ from it: {some(differing)} (--deploy sends them)")
    return current["release"]
