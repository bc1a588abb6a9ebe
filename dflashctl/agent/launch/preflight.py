"""Everything that a launch checks before it stops the old run."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..common.errors import CheckFailed, MissingPackage, ProbeFailed, UsageError
from ..common.manifest import Manifest, parents
from ..common.messages import Policy
from ..common.requests import LaunchRequest
from ..common.text import some
from ..doctor.interpreter import interpreter_must_run
from ..doctor.subprocesses import run
from ..health.gpus import check_gpus
from ..logs.patterns import compile_pattern
from ..store.context import Context
from ..store.releases import Releases
from ..store.runs import Run
from ..system.environment import find_interpreter, find_program, job_environment, with_rendezvous
from ..system.paths import host_path, require_readable
from .caches import Cache, check_clearable, find_caches
from .exec_limits import require_startable
from .free_gpus import require_enough_gpus
from .writable import check_overlay, check_records_and_log, check_tag_folder

_USES_ARGUMENTS = re.compile(r"\$\{?[@*]")
_TIMEOUT = 30


class Plan(NamedTuple):
    files: Manifest
    folder: Path
    python: Path
    argv: list[str]
    env: dict[str, str]
    links: dict[str, Path]
    copy_to: Path | None
    caches: list[Cache]
    gpu_ids: list[int] | None = None


def check_ready(context: Context, request: LaunchRequest, other_runs: list[Run]) -> Plan:
    place = context.place
    python = find_interpreter(request["python"], place)
    env = job_environment(request, python, place, request["tag"], request["gpus"])
    # Without this, torchrun kills a worker that is still saving 30 s after SIGTERM.
    env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(math.ceil(request["stop_timeout"])))
    if request["member"]:
        env = with_rendezvous(env, request["member"])
    check_arguments(request, env)
    folder = context.workspace.tag_folder(request["tag"])
    links = {name: host_path(to, place) for name, to in request["links"].items()}
    # A link into a tag's folder serves the other tags. In that folder it would replace its target.
    links = {n: to for n, to in links.items() if to not in (folder / n, folder.resolve() / n)}
    clear = request["clear"]
    listed = None if clear is None else [host_path(name, place, folder) for name in clear]
    plan = Plan(
        files=Releases(context.workspace).verified(request["release"]),
        folder=folder,
        python=python,
        argv=_bash_command(context, request),
        env=env,
        links=links,
        copy_to=host_path(to, place).resolve() if (to := request["copy_to"]) else None,
        caches=find_caches(listed, env, folder, links.values()),
    )
    with interpreter_must_run(python):
        run([str(python), "-I", "-S", "-c", ""], None, _TIMEOUT)
    _check_policy(plan.argv[0], request["policy"])
    if request["smoke"]:
        _check_syntax(plan.argv[0], request["smoke"]["command"], "smoke")
    _check_links(plan)
    if request["need_gpus"] and request["gpus"] is None:
        require_enough_gpus(place, env, request["need_gpus"])
    elif request["need_gpus"]:
        plan = plan._replace(gpu_ids=request["gpus"])
    else:
        plan = plan._replace(gpu_ids=check_gpus(context, request["gpus"], env))
    if plan.copy_to:
        _check_copy_to(context, plan.copy_to, plan.files, other_runs)
        check_overlay(context, plan.copy_to, plan.files)
    check_tag_folder(context, folder, plan.files, links, request["fresh"])
    check_records_and_log(context, request["tag"])
    needed = _needed_paths(context, plan, request["env_file"])
    if request["fresh"]:
        _check_fresh(plan, needed)
    if not request["keep_cache"]:
        protected = {folder / p: "files of the release" for f in plan.files for p in parents(f)}
        protected |= needed
        for cache in plan.caches:
            check_clearable(context, cache.folder, request["tag"], protected)
    return plan


def check_arguments(request: LaunchRequest, env: dict[str, str]) -> None:
    texts = {f"argument {number}": text for number, text in enumerate(request["args"], 1)}
    texts |= {
        "`command`": f'{request["command"]} "$@"',
        "`notify`": request["policy"]["notify"] or "",
    }
    require_startable(texts, env | request["env"])


def _bash_command(context: Context, request: LaunchRequest) -> list[str]:
    bash = find_program("bash", context.place)
    if not bash:
        raise MissingPackage("bash")
    command = request["command"].strip()
    if request["args"] and not _USES_ARGUMENTS.search(command):
        if not _takes_arguments_at_its_end(command):
            raise UsageError(
                "`command` does not say where its arguments go",
                'write "$@" there, such as: python train.py "$@" | tee train.log',
            )
        command += ' "$@"'
    _check_syntax(bash, command, "command")
    # Without pipefail, `train | tee` succeeds though the training crashes.
    return [bash, "-o", "pipefail", "-c", command, "bash", *request["args"]]


def _check_syntax(bash: str, command: str, setting: str) -> None:
    try:
        run([bash, "-n", "-c", command], None, _TIMEOUT)
    except ProbeFailed as error:
        message = f"bash cannot read `{setting}`: {error.message}"
        raise UsageError(message, f"correct `{setting}` in hosts.yaml") from None


def _check_policy(bash: str, policy: Policy) -> None:
    if policy["notify"]:
        _check_syntax(bash, policy["notify"], "notify")
    if policy["progress_pattern"]:
        compile_pattern(policy["progress_pattern"])


def _takes_arguments_at_its_end(command: str) -> bool:
    """Whether "$@" can be appended: the command does not end in a pipe, a comment or `&`."""
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|[<>]&|&>""", "_", command, flags=re.DOTALL)
    last_line = unquoted.rpartition("\n")[2]
    last_part = re.split(r"&&|\|\||[;&]", last_line)[-1]
    return bool(last_part.strip()) and "|" not in last_part and not re.search(r"(^|\s)#", last_line)


def _check_links(plan: Plan) -> None:
    for name, target in plan.links.items():
        if not target.exists():
            raise UsageError(
                f"the link {name} points to {target}, which is not on the host",
                "create it there, or correct `links` in hosts.yaml",
            )
        require_readable(target)
        clashes = [p for p in plan.files if p == name or name in parents(p) or p in parents(name)]
        if clashes:
            raise UsageError(
                f"the link {name} would hide {some(clashes)} of the release",
                f"rename the link, or add {name} to `exclude` and deploy again",
            )


def _check_copy_to(context: Context, folder: Path, files: Manifest, other_runs: list[Run]) -> None:
    workspace, root = context.workspace, context.place["project_root"]
    ours = (workspace.private, workspace.tags)
    if any(folder.is_relative_to(p.resolve()) for p in ours) or (root and folder == Path(root)):
        raise UsageError(
            f"`copy_to` is {folder}, which holds the project's or dflashctl's own files",
            "name the folder that the start script reads from",
        )
    folders = {parent for path in files for parent in parents(path)}
    blocked = [path for path in files if (folder / path).is_dir()] + [
        path for path in folders if os.path.lexists(folder / path) and not (folder / path).is_dir()
    ]
    if blocked:
        raise CheckFailed(
            f"in {folder}, {some(sorted(blocked))} is a folder where the release has a file, "
            "or the reverse",
            "`copy_to` deletes nothing: move it away on the host",
        )
    wanted = {folder / path: entry for path, entry in files.items()}
    for live in other_runs:
        # A run whose record is damaged may use this folder.
        if theirs := str(folder) if live.damaged else live.record["copy_to"]:
            used = Releases(live.workspace).manifest(live.record["release"])
            differing = [p for p, e in used.items() if wanted.get(Path(theirs, p), e) != e]
            if differing:
                raise CheckFailed(
                    f"the live run {live.tag} uses other versions of {some(differing)} in {theirs}",
                    f"stop it first (dflashctl stop --tag {live.tag}), or use another `copy_to`",
                )


def _check_fresh(plan: Plan, needed: dict[Path, str]) -> None:
    folder = plan.folder.resolve()
    inside = {path: real for path in needed if (real := path.resolve()).is_relative_to(folder)}
    for path, real in inside.items():
        name = str(real.relative_to(folder))
        if not any(name == file or name in parents(file) for file in plan.files):
            raise UsageError(
                f"--fresh would move {needed[path]}, {path}",
                "keep it outside the tag's folder, or launch without --fresh",
            )


def _needed_paths(context: Context, plan: Plan, env_file: str | None) -> dict[Path, str]:
    needed = {plan.python.parent: "the job's interpreter"}
    needed |= {target: f"the target of the link {name}" for name, target in plan.links.items()}
    if env_file:
        needed[host_path(env_file, context.place)] = "`env_file`"
    if plan.copy_to:
        needed[plan.copy_to] = "`copy_to`"
    if root := context.place["project_root"]:
        needed[Path(root)] = "the project"
    return needed
