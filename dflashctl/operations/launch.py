"""`launch`: pick the release, then have the host replace the old run with a new one."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DflashctlError, UsageError
from dflashctl.agent.common.hashing import release_id
from dflashctl.agent.common.manifest import changed_paths
from dflashctl.agent.common.messages import LaunchResult, RunSpec, RunStatus
from dflashctl.agent.common.placeholders import program_of, without_secrets
from dflashctl.agent.common.requests import Earlier, LaunchFlags, LaunchRequest
from dflashctl.agent.common.secrets import spans
from dflashctl.agent.common.text import count, duration, shell_words, some
from dflashctl.config.owner import owner_name
from dflashctl.config.settings import Settings
from dflashctl.config.variables import pass_secrets, secrets_in
from dflashctl.host.connection import Host
from dflashctl.operations.consent import confirmed
from dflashctl.operations.deploy import Deployed, DeployOptions, deploy
from dflashctl.operations.job_env import job_env
from dflashctl.operations.smoke import smoke_test
from dflashctl.project.scan import scan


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
    same_args: bool = False
    job: str | None = None
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None: from the laptop
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.from_run is not None and self.same_args:
            raise UsageError("--from already repeats that run's arguments", "drop --same-args")
        if self.timeout is not None and not self.flags["wait"]:
            raise UsageError("--timeout limits --wait, and not the job", "add --wait, or drop it")
        if "CUDA_VISIBLE_DEVICES" in self.variables and (self.gpus or self.need_gpus):
            flag = "--gpus" if self.gpus else "--need-gpus"
            raise UsageError(f"{flag} sets CUDA_VISIBLE_DEVICES itself", "drop it from --env")
        if self.need_gpus and (self.gpus or self.session):
            raise UsageError(
                "--need-gpus picks the GPUs and the session itself", "drop --gpus and --session"
            )
        if self.flags["after"] and self.flags["now"]:
            raise UsageError("--after stops nothing", "drop --now, or --after")
        if self.flags["after"] and self.tag is None and self.from_run is None:
            raise UsageError("--after needs a tag", "such as: dflashctl launch --after --tag next")


def launch(host: Host, options: LaunchOptions) -> LaunchResult:
    request = launch_request(host, options)
    past = None if options.from_run is None else host.request(requests.PAST_RUN, options.from_run)
    if options.deploy:
        options.on_deploy(deployed := deploy(host, DeployOptions()))
        request["release"] = deployed["release"]
    elif not past:
        request["release"] = announce_release(host)
    if past:
        repeat(host, options, request, past)
    else:
        earlier = host.request(requests.EARLIER, options.tag)
        keep_place(host, options, request, earlier)
        keep_arguments(host, options, request, earlier["launches"])

    def check() -> None:
        confirmed(lambda: host.request(requests.CHECK_LAUNCH, request), request, options.confirm)

    smoke_test(host, request, options.on_status, check)
    on_status = requests.STATUS_CHANGED.to(options.on_status)
    return confirmed(
        lambda: host.request(requests.LAUNCH, request, on_status), request, options.confirm
    )


def launch_request(host: Host, options: LaunchOptions) -> LaunchRequest:
    """Build the request as far as possible without connecting. The release is set later."""
    settings = host.config.settings
    command = _command(settings, options.job)
    if not (command or options.args or options.same_args) and options.from_run is None:
        raise UsageError(
            f"the host {host.config.name} has no `command`",
            "add one to hosts.yaml, name a --job, repeat the last one with --same-args, or give "
            "it here: dflashctl launch --tag T -- python train.py",
        )
    request: LaunchRequest = {
        **job_env(host.config),
        **options.flags,
        "release": "",
        "tag": options.tag or "",
        "session": options.session or settings.session,
        "command": command or shlex.join(options.args),
        "args": list(options.args) if command else [],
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
        "owner": owner_name(),
        "job": options.job,
        "variables": {},
        "need_gpus": options.need_gpus,
        "trial": None,
        "smoke": {"command": settings.smoke, "timeout": settings.smoke_timeout}
        if settings.smoke and options.smoke
        else None,
        "timeout": options.timeout,
    }
    _set_variables(host, request, options.variables)
    return request


def _command(settings: Settings, job: str | None) -> str | None:
    if job is not None and job not in settings.jobs:
        known = f"it has: {some(list(settings.jobs), 20)}" if settings.jobs else ""
        hint = known or "add it, as in: jobs: {eval: python eval.py}"
        raise UsageError(f"`jobs` in hosts.yaml has no {job!r}", hint)
    return settings.command if job is None else settings.jobs[job]


def _set_variables(host: Host, request: LaunchRequest, given: Mapping[str, str | None]) -> None:
    """Give the job these variables, except those that the request has from --env already."""
    new = {name: value for name, value in given.items() if name not in request["variables"]}
    names = [name for name, value in new.items() if value is None]
    secrets = pass_secrets(host.config.root, names)
    if unset := [name for name in names if name not in secrets]:
        raise UsageError(
            f"--env {unset[0]} takes a secret from your shell, where {unset[0]} is not set",
            f"export {unset[0]}=..., or give a value that may be recorded: --env {unset[0]}=VALUE",
        )
    request["variables"] |= new
    request["env"] |= {name: value or "" for name, value in new.items()} | secrets
    request["secrets"] += secrets.values()
    request["from_laptop"] = [*(name for name in request["from_laptop"] if name not in new), *names]
    for name, value in request["variables"].items():
        if value and spans(value, request["secrets"]):
            raise UsageError(
                f"--env {name}=... would record a secret",
                f"export {name} in your shell, and pass it as: --env {name}",
            )


def repeat(host: Host, options: LaunchOptions, request: LaunchRequest, spec: RunSpec) -> None:
    """Fill in the request from a past run. It keeps the release of a deploy, if it has one."""
    request["release"] = request["release"] or spec["release"]
    request["tag"] = options.tag or spec["tag"]
    if options.job is None:
        request["command"], request["job"] = spec["command"], spec.get("job")
    _reuse_arguments(host, options, request, spec)
    _reuse_place(options, request, spec)
    host.notice(
        f"repeating {_name(spec)} {_place(request)}: "
        f"release {request['release']}, {_command_line(request)}"
    )


def keep_place(
    host: Host, options: LaunchOptions, request: LaunchRequest, earlier: Earlier
) -> None:
    """Relaunch a job in its earlier session and on its GPUs, so it replaces no other job."""
    run, last = earlier["run"], next(iter(earlier["launches"]), None)
    request["tag"] = run["tag"] if run else request["tag"]
    if options.tag is not None:
        if options.session or options.need_gpus:
            return
        if run and earlier["live"]:
            run = run if run["session"] != request["session"] else None
        else:
            run = last if last and last.get("need_gpus") and not options.gpus else None
    if run:
        _reuse_place(options, request, run)
        host.notice(f"launching {request['tag']} again {_place(request)}")


def keep_arguments(
    host: Host, options: LaunchOptions, request: LaunchRequest, launches: list[RunSpec]
) -> None:
    """With --same-args, take the tag's last arguments. Without it, name those that are left out."""
    of_this_job = [one for one in launches if one.get("job") == options.job]
    if options.same_args:
        if not (found := launches if options.job is None else of_this_job):
            what = f"launch of the job {options.job}" if launches else "launch"
            raise UsageError(
                f"the tag {request['tag']} has no earlier {what}, so --same-args has no arguments",
                "give them after --, or take another tag's with --from TAG",
            )
        request["job"] = found[0].get("job")
        request["command"] = _command(host.config.settings, request["job"]) or found[0]["command"]
        _reuse_arguments(host, options, request, found[0])
        host.notice(f"with the arguments of {_name(found[0])}: {_command_line(request)}")
    elif found := of_this_job or (launches if options.job is None else []):
        _say_what_is_dropped(host, request, found[0])


def _reuse_place(options: LaunchOptions, request: LaunchRequest, spec: RunSpec) -> None:
    if not (options.need_gpus or options.gpus or options.session):
        request["need_gpus"] = spec.get("need_gpus")
    if not request["need_gpus"]:  # or else the host picks the session and the GPUs
        request["session"] = options.session or spec["session"]
        request["gpus"] = options.gpus or (None if spec.get("need_gpus") else spec["gpus"])


def _reuse_arguments(
    host: Host, options: LaunchOptions, request: LaunchRequest, spec: RunSpec
) -> None:
    request["args"] = [*spec["args"], *options.args]
    _set_variables(host, request, spec.get("variables", {}))
    if request["tag"] == spec["tag"] and not options.args and request["job"] == spec.get("job"):
        request["trial"] = spec.get("trial")


def _say_what_is_dropped(host: Host, request: LaunchRequest, spec: RunSpec) -> None:
    was, now = program_of(spec), program_of(without_secrets(request, request["secrets"]))
    lost = {n: v for n, v in spec.get("variables", {}).items() if n not in request["variables"]}
    words = ["--job", was["job"]] if was["job"] and not now["job"] else []
    words += _env_flags(lost)
    if was["args"] != now["args"][: len(was["args"])]:
        words += ["--", *was["args"]]
    if words:
        verb = "replaces" if now["args"] and "--" in words else "drops"
        host.notice(
            f"this launch {verb} the arguments of {_name(spec)}: {shell_words(words)}\n"
            "  --same-args keeps a tag's last arguments; these come back with: "
            f"dflashctl launch --from {spec['id'].partition('-')[0]} --deploy"
        )


def _env_flags(variables: Mapping[str, str | None]) -> list[str]:
    pairs = (("--env", n if value is None else f"{n}={value}") for n, value in variables.items())
    return [word for pair in pairs for word in pair]


def _name(spec: RunSpec) -> str:
    return f"run {spec['id'].partition('-')[0]} of {spec['tag']}"


def _place(request: LaunchRequest) -> str:
    if request["need_gpus"]:
        return f"on any {count(request['need_gpus'], 'free GPU')}"
    gpus = f", on GPUs {','.join(map(str, request['gpus']))}" if request["gpus"] else ""
    return f"in session {request['session']}{gpus}"


def _command_line(request: LaunchRequest) -> str:
    shown = program_of(request)
    line = f"{shown['command']} {shell_words(shown['args'])}".rstrip()
    flags = shell_words(_env_flags(request["variables"]))
    return f"{line}, with {flags}" if flags else line


def announce_release(host: Host) -> str:
    try:
        local = scan(host.config).files
    except DflashctlError as error:
        local = None
        host.notice(f"cannot compare the release with the local files: {error.message}")
    current = host.request(requests.CURRENT_RELEASE, release_id(local) if local else None)
    host.notice(f"release {current['release']}, deployed {duration(current['age'])} ago")
    if local and (files := current["files"]) is not None:
        if differing := changed_paths(files, local):
            host.notice(f"local files differ from it: {some(differing)} (--deploy sends them)")
        if extra := sorted(files.keys() - local.keys()):
            host.notice(
                f"it also has {some(extra)}, deleted or ignored here: "
                f"the next deploy removes {'it' if len(extra) == 1 else 'them'}"
            )
    return current["release"]
