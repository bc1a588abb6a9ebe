"""The public Python API, which the commands for a host or a group call too.

Each method imports its operation when it runs, so that a command loads only what it needs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from dflashctl.agent.common import messages, requests
from dflashctl.agent.common.errors import UsageError
from dflashctl.config import values
from dflashctl.config.load import HostConfig, Inventory
from dflashctl.config.values import parsed
from dflashctl.host.connection import Host

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import RunStatus
    from dflashctl.operations.check import Checked
    from dflashctl.operations.deploy import Deployed
    from dflashctl.operations.diff import Difference
    from dflashctl.operations.doctor.checklist import Check, DoctorReport
    from dflashctl.operations.exec import Executed, Streams
    from dflashctl.operations.forward import Forwarded
    from dflashctl.operations.group.members import Answer
    from dflashctl.operations.logs import WholeLog
    from dflashctl.operations.pull import Pulled
    from dflashctl.operations.push import Pushed
    from dflashctl.operations.rm import Removed
    from dflashctl.operations.setup import SetupPlan, SetupResult
    from dflashctl.operations.sweep import Swept
    from dflashctl.operations.wait import Waited

T = TypeVar("T")
P = ParamSpec("P")
PathLike = str | os.PathLike[str]


def _ignore(*_: object) -> None:
    pass


def connect(
    host: str | None = None,
    config: PathLike | None = None,
    on_notice: Callable[[str], None] = _ignore,
) -> Client:
    """Return a client for a host or group in hosts.yaml. It connects on its first call."""
    configs = Inventory(Path(config) if config else None).pick(host)
    group = configs[0].group

    def notice(one: HostConfig, text: str) -> None:
        on_notice(f"{one.name}: {text}" if group else text)

    return Client([Host(one, partial(notice, one)) for one in configs], group)


class Client:
    """A host or group, with one connection to each host until `close`. Use it from one thread."""

    def __init__(self, hosts: list[Host], group: str | None = None) -> None:
        self._hosts = hosts
        self.is_group = group is not None
        self.name = group or hosts[0].config.name
        self.config = hosts[0].config

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Runs continue, and the next call connects again."""
        for host in self._hosts:
            host.disconnect()

    @property
    def members(self) -> list[Client]:
        """A client for each host of the group, or for the one host."""
        return [Client([host]) for host in self._hosts]

    def each(self, work: Callable[[Client], T]) -> list[Answer[T]]:
        """Call `work` on all members at once. Each answer has `host`, `result` and `error`."""
        from dflashctl.operations.group.members import each

        return each(self._hosts, lambda host: work(Client([host])))

    def everywhere(self, work: Callable[[Client], T]) -> dict[str, T]:
        """Call `work` on all members, and return the results by host. Raise if any fails."""
        from dflashctl.operations.group.members import results

        if not self.is_group:
            return {self.name: work(self)}
        answers = self.each(work)
        return dict(zip((one.host for one in answers), results(answers), strict=True))

    def check(self, files: Sequence[PathLike] = (), *, strict: bool = False) -> Checked:
        """Run the checks of `deploy` on the local files, without connecting."""
        from dflashctl.operations.check import check
        from dflashctl.operations.group.releases import check_group

        return self._dispatch(check, check_group, _paths(files), strict)

    def deploy(
        self,
        files: Sequence[PathLike] = (),
        *,
        dry_run: bool = False,
        check: bool = True,
        strict: bool = False,
    ) -> Deployed:
        """Make the project the current release, or add only `files` to the current one."""
        from dflashctl.operations.deploy import DeployOptions, deploy
        from dflashctl.operations.group.releases import deploy_group

        options = DeployOptions(_paths(files), dry_run, check, strict)
        return self._dispatch(deploy, deploy_group, options)

    def launch(
        self,
        tag: str | None = None,
        args: Sequence[str] = (),
        *,
        deploy: bool = False,
        from_run: str | int | None = None,
        same_args: bool = False,
        job: str | None = None,
        env: Mapping[str, str | None] | Sequence[str] = (),
        after: bool = False,
        wait: bool = False,
        timeout: float | str | None = None,
        fresh: bool = False,
        now: bool = False,
        keep_cache: bool = False,
        gpus: Sequence[int] | str | None = None,
        need_gpus: int | None = None,
        smoke: bool = True,
        session: str | None = None,
        force: bool = False,
        confirm: Callable[[str], bool] = lambda _: False,
        on_deploy: Callable[[Deployed], None] = _ignore,
        on_status: Callable[[RunStatus], None] = _ignore,
    ) -> messages.LaunchResult:
        """Start a run, or queue it. The result has `status`, `failed`, `timed_out` and `tail`."""
        from dflashctl.operations.group.launch import launch_group
        from dflashctl.operations.launch import LaunchOptions, launch

        options = LaunchOptions(
            tag=_tag(tag),
            args=_words(args),
            session=parsed("--session", values.parse_session, session),
            gpus=_gpus(gpus),
            need_gpus=_gpu_count(need_gpus),
            smoke=smoke,
            deploy=deploy,
            from_run=None if from_run is None else str(from_run),
            same_args=same_args,
            job=job,
            variables=_variables(env),
            timeout=parsed("--timeout", values.parse_duration, timeout),
            flags=requests.LaunchFlags(
                now=now, keep_cache=keep_cache, fresh=fresh, force=force, wait=wait, after=after
            ),
            confirm=confirm,
            on_deploy=on_deploy,
            on_status=on_status,
        )
        return self._dispatch(launch, launch_group, options)

    def sweep(
        self,
        tag: str,
        params: Mapping[str, Sequence[object]],
        args: Sequence[str] = (),
        *,
        deploy: bool = False,
        job: str | None = None,
        env: Mapping[str, str | None] | Sequence[str] = (),
        need_gpus: int | None = None,
        gpus: Sequence[int] | str | None = None,
        session: str | None = None,
        fresh: bool = False,
        keep_cache: bool = False,
        smoke: bool = True,
        force: bool = False,
        dry_run: bool = False,
        confirm: Callable[[str], bool] = lambda _: False,
        on_deploy: Callable[[Deployed], None] = _ignore,
    ) -> Swept:
        """Queue a run for each combination, with `{name}` filled in. The result has `trials`."""
        from dflashctl.operations.launch import LaunchOptions
        from dflashctl.operations.sweep import refuse_group, sweep

        options = LaunchOptions(
            tag=_tag(str(tag)),
            args=_words(args),
            session=parsed("--session", values.parse_session, session),
            gpus=_gpus(gpus),
            need_gpus=_gpu_count(need_gpus),
            smoke=smoke,
            deploy=deploy,
            from_run=None,
            job=job,
            variables=_variables(env),
            flags=requests.LaunchFlags(
                now=False, keep_cache=keep_cache, fresh=fresh, force=force, wait=False, after=False
            ),
            confirm=confirm,
            on_deploy=on_deploy,
            on_status=_ignore,
        )
        listed = {name: _words(given) for name, given in params.items()}
        return self._dispatch(sweep, refuse_group, options, listed, dry_run)

    def watch(
        self,
        tag: str | None = None,
        *,
        grep: Sequence[str] = (),
        lines: int = 15,
        until: str | None = None,
        timeout: float | str | None = None,
        once: bool = False,
        forever: bool = False,
        log: str | None = None,
        on_lines: Callable[[str, list[str]], None] = _ignore,
        on_status: Callable[[RunStatus], None] = _ignore,
    ) -> messages.WatchResult:
        """Follow a run, calling `on_lines(host, lines)`. The result has `status` and `reason`."""
        from dflashctl.operations.group.watch import watch_group
        from dflashctl.operations.watch import watch

        if once and forever:
            raise UsageError("--once and --forever exclude each other", "drop one of them")
        request = requests.WatchRequest(
            tag=_tag(tag),
            log=None if log is None else _words([log])[0],
            grep=[
                parsed("--grep", values.parse_pattern, pattern) or "" for pattern in _words(grep)
            ],
            lines=_count("lines", lines),
            until=parsed("--until", values.parse_pattern, until),
            timeout=parsed("--timeout", values.parse_duration, timeout),
            once=once,
            forever=forever,
            progress_pattern=None,
            resume=None,
        )
        return self._dispatch(watch, watch_group, request, on_lines, on_status)

    def wait(
        self,
        tags: Sequence[str] = (),
        *,
        timeout: float | str | None = None,
        on_status: Callable[[str, RunStatus], None] = _ignore,
    ) -> Waited:
        """Wait for these tags or globs to end. The result has `runs`, `succeeded` and `reason`."""
        from dflashctl.operations.wait import wait, wait_group

        seconds = parsed("--timeout", values.parse_duration, timeout)
        return self._dispatch(wait, wait_group, _patterns(tags), seconds, on_status)

    def status(self, tag: str | None = None, *, run: str | int | None = None) -> RunStatus:
        """Return a run's state, progress and findings. The default is the latest run."""
        return self._verdict(requests.STATUS, _which(tag, run))

    def diagnose(self, tag: str | None = None, *, run: str | int | None = None) -> RunStatus:
        """Return a run's status, with added findings about its GPUs."""
        return self._verdict(requests.DIAGNOSE, _which(tag, run))

    def logs(
        self,
        tag: str | None = None,
        *,
        run: str | int | None = None,
        on_bytes: Callable[[str, bytes], None] | None = None,
    ) -> WholeLog:
        """Return a run's whole log as `text`, or pass it in pieces to `on_bytes(host, data)`."""
        from dflashctl.operations.logs import group_logs, logs

        return self._dispatch(logs, group_logs, _which(tag, run), on_bytes)

    def stop(
        self,
        tag: str | None = None,
        *,
        session: str | None = None,
        now: bool = False,
        queued: bool = False,
        all: bool = False,
        force: bool = False,
        confirm: Callable[[str], bool] = lambda _: False,
    ) -> messages.StopResult:
        """Stop runs and their queue. The result has `status`, `stopped`, `cancelled` and `runs`."""
        from dflashctl.operations.group.stop import stop_group
        from dflashctl.operations.stop import stop

        session = parsed("--session", values.parse_session, session)
        if all and (tag is not None or session):
            raise UsageError("--all goes with neither --tag nor --session", "drop one of them")
        request = requests.StopRequest(
            tag=None if tag is None else _patterns([tag])[0],
            session=session,
            queued=queued,
            all=all,
            consent={"force": force, "confirmed": []},
        )
        return self._dispatch(stop, stop_group, request, now, confirm)

    def resume(self, tags: Sequence[str] = ()) -> requests.ResumeResult:
        """Start again what a shutdown lost. The result has `resumed`, `not_resumed` and `older`."""
        from dflashctl.operations.group.resume import resume_group
        from dflashctl.operations.resume import resume

        return self._dispatch(resume, resume_group, _patterns(tags))

    def rollback(self, release: str | None = None, *, dry_run: bool = False) -> messages.RolledBack:
        """Make an earlier release the current one."""
        from dflashctl.operations.group.releases import rollback_group

        request = requests.RollbackRequest(release=_name(release), dry_run=dry_run)
        return self._dispatch(
            lambda host: host.request(requests.ROLLBACK, request),
            lambda hosts: rollback_group(hosts, request["release"], dry_run),
        )

    def pull(
        self,
        paths: Sequence[str] = (),
        *,
        tag: str | None = None,
        to: PathLike | None = None,
        log: bool = False,
        on_progress: Callable[[str, int, int], None] = _ignore,
    ) -> Pulled:
        """Download from a tag's folder, calling `on_progress(host, bytes_done, bytes_total)`."""
        from dflashctl.operations.group.pull import pull_group
        from dflashctl.operations.pull import PullOptions, pull

        options = PullOptions(_tag(tag), _words(paths), log, Path(to) if to else None)
        return self._dispatch(pull, pull_group, options, on_progress)

    def push(
        self,
        paths: Sequence[PathLike],
        *,
        to: str = "data",
        force: bool = False,
        on_progress: Callable[[str, int, int], None] = _ignore,
    ) -> Pushed:
        """Upload into a folder of the workspace, calling `on_progress` as `pull` does."""
        from dflashctl.operations.group.push import push_group
        from dflashctl.operations.push import PushOptions, push

        options = PushOptions(_words(paths), _words([to])[0], force)
        return self._dispatch(push, push_group, options, on_progress)

    def runs(
        self,
        tag: str | Sequence[str] | None = None,
        *,
        limit: int = 20,
        metrics: Sequence[str] = (),
        sort: str | None = None,
        desc: bool = False,
    ) -> list[messages.ListedRun]:
        """Return one host's runs and queued launches: the newest first, or the best by `sort`."""
        if desc and not sort:
            raise UsageError("--desc needs a metric to sort by", "add one, as in: --sort accuracy")
        query = requests.RunsQuery(
            patterns=[] if tag is None else _patterns(tag),
            limit=_count("limit", limit),
            metrics=_words(metrics),
            sort=sort,
            desc=desc,
        )
        return self._one.request(requests.RUNS, query)

    def releases(self, *, limit: int = 20) -> list[messages.ReleaseInfo]:
        """Return one host's releases, the most recently current first."""
        return self._one.request(requests.RELEASES, _count("limit", limit))

    def diff(
        self, old: str | None = None, new: str | None = None, *, names_only: bool = False
    ) -> Difference:
        """Compare release `old` (default: current) with `new` (default: the working tree)."""
        from dflashctl.operations.diff import diff

        return diff(self._one, _name(old), _name(new), names_only)

    def du(self) -> requests.DiskUsage:
        """Return what takes the space in one host's workspace, and what its disks have free."""
        return self._one.request(requests.DISK_USAGE, None)

    def rm(
        self,
        tags: Sequence[str],
        *,
        keep: Sequence[str] = (),
        keep_best: str | None = None,
        desc: bool = False,
        force: bool = False,
        dry_run: bool = False,
        confirm: Callable[[Removed], bool] = lambda _: False,
    ) -> Removed:
        """Delete these tags' folders and logs, with `force` or if `confirm` agrees."""
        from dflashctl.operations.rm import remove, remove_group

        if not keep_best and (desc or keep_best is not None):
            raise UsageError("--keep-best needs a metric", "add one, as in: --keep-best accuracy")
        query = requests.RemovalQuery(
            tags=_patterns(tags),
            keep=_patterns(keep),
            keep_best=keep_best,
            desc=desc,
            missing_ok=False,
        )
        return self._dispatch(remove, remove_group, query, dry_run, lambda p: force or confirm(p))

    def forward(
        self,
        ports: Sequence[str | int],
        *,
        on_ready: Callable[[list[Forwarded]], None] = _ignore,
        stop: threading.Event | None = None,
    ) -> None:
        """Carry each `[LOCAL:]PORT` to one host's loopback. It blocks until `stop` is set."""
        from dflashctl.operations.forward import forward

        forward(self._one, _words(ports), on_ready, stop or threading.Event())

    def gpus(self) -> messages.GpuReport:
        """Return one host's GPUs, and warnings about them."""
        return self._one.request(requests.GPUS, None)

    def stacks(self, tag: str | None = None, *, saved: bool = False) -> messages.StacksReport:
        """Return the stack of each thread of the job on one host."""
        return self._one.request(requests.STACKS, requests.StacksQuery(tag=_tag(tag), saved=saved))

    def curves(
        self, tags: Sequence[str] = (), *, metric: str | None = None
    ) -> list[messages.TagCurves]:
        """Return the curves of these tags or globs, or the latest run's: all, or one `metric`."""
        from dflashctl.operations.group.curves import group_curves

        query = requests.CurvesQuery(patterns=_patterns(tags), metric=metric)
        return self._dispatch(
            lambda host: host.request(requests.CURVES, query),
            lambda hosts: group_curves(hosts, query),
        )

    def doctor(
        self, *, patience: float | str | None = None, on_check: Callable[[Check], None] = _ignore
    ) -> DoctorReport:
        """Check one host, from ssh to torch. The result's `fit` says whether it passed."""
        from dflashctl.operations.doctor.checklist import DEFAULT_TIMEOUT, doctor

        if (timeout := parsed("--patience", values.parse_duration, patience)) == 0:
            raise UsageError("--patience must be above 0", "give each probe some time, such as 2m")
        return doctor(self._one, on_check, timeout or DEFAULT_TIMEOUT)

    def plan_setup(
        self,
        files: Sequence[PathLike] = (),
        *,
        extras: Sequence[str] = (),
        groups: Sequence[str] = (),
        environment: bool = True,
    ) -> SetupPlan:
        """Return the plan of what `setup` would install on one host."""
        from dflashctl.operations.setup import plan

        return plan(self._one, _paths(files), _words(extras), environment, _words(groups))

    def apply_setup(self, plan: SetupPlan, on_line: Callable[[str], None] = _ignore) -> SetupResult:
        """Carry out a plan from `plan_setup`. `on_line` gets the installers' output."""
        from dflashctl.operations.setup import apply

        return apply(self._one, plan, on_line)

    def exec(
        self, argv: Sequence[str], *, tag: str | None = None, input: bytes | str = b""
    ) -> Executed:
        """Run a program on one host. The result has `exit_code`, `stdout` and `stderr`."""
        from dflashctl.operations.exec import Captured

        streams = Captured(input.encode() if isinstance(input, str) else input)
        code = self.interact("exec", streams, argv, tag=tag)
        _, stdout, stderr = (buffer.getvalue() for buffer in streams.buffers)
        return {"exit_code": code, "stdout": stdout, "stderr": stderr}

    def interact(
        self,
        kind: messages.ExecuteKind,
        streams: Streams,
        argv: Sequence[str] = (),
        *,
        tag: str | None = None,
        read_only: bool = False,
    ) -> int:
        # Not public: the command line uses this to connect its own terminal to a command.
        from dflashctl.operations.exec import execute

        if kind == "exec" and not argv:
            raise UsageError("there is no command to run", "such as: dflashctl exec -- ls -l")
        return execute(self._one, kind, _tag(tag), _words(argv), streams, read_only)

    @property
    def _one(self) -> Host:
        if self.is_group:
            raise UsageError(
                f"{self.name} is a group, and this asks one host",
                "ask each member, as in: client.each(lambda member: member.gpus())",
            )
        return self._hosts[0]

    def _dispatch(
        self,
        on_host: Callable[Concatenate[Host, P], T],
        on_group: Callable[Concatenate[Sequence[Host], P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run the operation for one host or the one for a group, whichever this client is."""
        if self.is_group:
            return on_group(self._hosts, *args, **kwargs)
        return on_host(self._hosts[0], *args, **kwargs)

    def _verdict(
        self, request: requests.Request[requests.Which, RunStatus], which: requests.Which
    ) -> RunStatus:
        from dflashctl.operations.group.verdict import group_status

        return self._dispatch(
            lambda host: host.request(request, which),
            lambda hosts: group_status(hosts, request, which),
        )


def _tag(tag: str | None) -> str | None:
    return parsed("--tag", values.parse_tag, tag)


def _patterns(tags: Sequence[str] | str) -> list[str]:
    return [word if set("*?[") & set(word) else _tag(word) or "" for word in _words(tags)]


def _which(tag: str | None, run: str | int | None) -> requests.Which:
    if tag is not None and run is not None:
        raise UsageError("--tag and --run exclude each other", "drop one of them")
    return _tag(tag) if run is None else {"run": str(run)}


def _variables(env: Mapping[str, str | None] | Sequence[str]) -> dict[str, str | None]:
    """Read `NAME=value` words or a mapping. A bare name, or None, is a secret from the laptop."""
    if isinstance(env, Mapping):
        env = [name if value is None else f"{name}={value}" for name, value in env.items()]
    return dict(filter(None, (parsed("--env", values.parse_variable, w) for w in _words(env))))


def _name(release: object) -> str | None:
    if release == "":
        raise UsageError("the release's name is empty", "name a release or a tag, or leave it out")
    return None if release is None else str(release)


def _count(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise UsageError(f"{name}={value!r} is not a count", "pass a whole number, such as 20")
    return min(value, sys.maxsize)


def _gpus(gpus: object) -> list[int] | None:
    return parsed("--gpus", values.parse_gpus, None if gpus is None else ",".join(_words(gpus)))


def _gpu_count(value: object) -> int | None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise UsageError(f"--need-gpus {value} is not a count of GPUs", "give 1 or more")
    return value


def _words(given: object) -> list[str]:
    """Return the items as strings. A single string counts as one item."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    words = list(map(str, given))
    if any("\0" in word for word in words):
        raise UsageError("an argument contains a NUL character", "pass such data in a file")
    return words


def _paths(paths: Sequence[PathLike]) -> list[Path]:
    return list(map(Path, _words(paths)))
