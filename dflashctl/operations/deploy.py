"""`deploy`: check, send what changed, verify, activate."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from dflashctl.agent.manifest import Manifest
from dflashctl.agent.messages import Bundle, CommitRequest, DeployPlan, DeployRequest
from dflashctl.agent.storage import hash_file
from dflashctl.agent.text import size
from dflashctl.host.connection import Host
from dflashctl.host.transport import UploadFailed
from dflashctl.operations.check import check
from dflashctl.project.bundle import packed

_WORTH_A_NOTICE = 10_000_000


class Deployed(TypedDict):
    release: str
    previous: str | None
    files: int
    changed: list[str]
    removed: list[str]
    bytes_sent: int
    dry_run: bool


def deploy(
    host: Host, paths: Sequence[Path] = (), dry_run: bool = False, syntax: bool = True
) -> Deployed:
    """With `paths`, those are laid over the current release. Without, the project replaces it."""
    files = check(host.config, paths, host.notice, syntax).files
    overlay, bytes_sent = bool(paths), 0
    request = DeployRequest(files=files, overlay=overlay, dry_run=dry_run)
    plan: DeployPlan = host.request("plan_deploy", request)
    if plan["inbox"]:
        with packed(host.config.root, files, plan["missing"]) as bundle:
            bytes_sent = bundle.stat().st_size
            plan = _send(host, files, overlay, plan["missing"], bundle, plan["inbox"])
    elif not dry_run:
        plan = host.request(
            "commit_deploy", CommitRequest(files=files, overlay=overlay, bundle=None)
        )
    return {
        "release": plan["release"],
        "previous": plan["previous"],
        "files": plan["files"],
        "changed": plan["changed"],
        "removed": plan["removed"],
        "bytes_sent": bytes_sent,
        "dry_run": dry_run,
    }


def _send(
    host: Host, files: Manifest, overlay: bool, paths: list[str], file: Path, inbox: str
) -> DeployPlan:
    bundle = Bundle(
        paths=paths, sha256=hash_file(file), size=file.stat().st_size, streamed=True, push_output=""
    )
    if bundle["size"] > _WORTH_A_NOTICE:
        host.notice(f"sending {size(bundle['size'])}")
    if host.machine.pct and host.config.settings.transfer == "push":
        try:
            bundle["push_output"] = host.machine.pct.push(host.machine.transport, file, inbox)
            bundle["streamed"] = False
        except UploadFailed as error:
            host.notice(f"cannot push ({error.message}), so using `transfer: stream`")
    request = CommitRequest(files=files, overlay=overlay, bundle=bundle)
    plan: DeployPlan = host.request(
        "commit_deploy", request, attachment=file if bundle["streamed"] else None
    )
    return plan
