"""What a launch needs when nobody is there to see it fail, as at boot."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ..common.errors import CheckFailed, DflashctlError
from ..common.messages import RunStatus
from ..common.requests import LaunchRequest
from ..store.context import Context
from ..supervisor.notify import as_notice, deliver
from ..system.env_file import with_env_file
from ..system.environment import job_environment
from ..system.paths import host_path
from .boot_guard import exposed


def require_private(context: Context, request: LaunchRequest) -> None:
    """Refuse a tag's folder or an `env_file` that another user could have changed."""
    paths = [context.workspace.tag_folder(request["tag"])]
    paths += [host_path(name, context.place) for name in (request["env_file"],) if name]
    if culprit := next(filter(None, map(exposed, paths)), None):
        raise CheckFailed(f"another user can write {culprit}")


def notify_unstarted(context: Context, request: LaunchRequest, status: RunStatus) -> None:
    """Call `notify` for a launch that has no supervisor to do so."""
    if not (script := request["policy"]["notify"]):
        return
    place, name = context.place, request["env_file"]
    if name and not exposed(host_path(name, place)):
        with suppress(DflashctlError):
            request = with_env_file(request, name, place)
    folder = context.workspace.tag_folder(request["tag"])
    with suppress(OSError):  # a launch that has only waited has none yet
        folder.mkdir(parents=True, exist_ok=True)
    folder = folder if folder.is_dir() and not exposed(folder) else Path("/")
    env = job_environment(request, None, place, request["tag"])
    notice = as_notice(request["policy"]["host"], status)
    if problem := deliver(notice, script, folder, env, request["secrets"]):
        print(f"`notify` {problem}")
