"""`diff`: compare a release with another or with the working tree, and two runs' arguments."""

import difflib
import json
from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.manifest import FileEntry, changed_paths
from dflashctl.agent.common.messages import RunSpec
from dflashctl.agent.common.placeholders import program_of
from dflashctl.agent.common.text import redact
from dflashctl.host.connection import Host

MAX_COMPARED_BYTES = 1_000_000
_MAX_TOTAL_BYTES = 50_000_000
# In the worst case, difflib's time grows with the product of the two line counts.
_MAX_LINE_PAIRS = 10_000**2


class FileChange(TypedDict):
    path: str
    change: Literal["added", "removed", "changed"]
    diff: str | None  # unified; null for a binary, large or secret file, and with `names_only`


class LaunchChange(TypedDict):
    key: str  # of `status`: command, args, job, variables, gpu_ids or owner
    old: Any
    new: Any


class Difference(TypedDict):
    old: str
    new: str | None  # null for the working tree
    files: list[FileChange]
    launch: list[LaunchChange]  # how two runs differ besides their files


def diff(host: Host, old: str | None, new: str | None, names_only: bool) -> Difference:
    from dflashctl.project.scan import scan
    from dflashctl.project.selection import is_env_file

    before = host.request(requests.MANIFEST, old)
    after = host.request(requests.MANIFEST, new) if new else None
    a, b = before["files"], after["files"] if after else scan(host.config).files
    paths = sorted({*changed_paths(a, b), *changed_paths(b, a)})
    shown, budget = [], 0 if names_only else _MAX_TOTAL_BYTES
    for path in paths:
        size = max(side[path]["size"] for side in (a, b) if path in side)
        if size <= MAX_COMPARED_BYTES and size < budget and not is_env_file(path):
            shown.append(path)
            budget -= size
    stored = _contents(host, (s[p] for s in ([a, b] if after else [a]) for p in shown if p in s))
    diffs, secrets = {}, host.config.secrets
    for path in shown:
        was = stored[a[path]["sha256"]] if path in a else None
        now = None
        if path in b:
            now = stored[b[path]["sha256"]] if after else (host.config.root / path).read_bytes()
        text = _unified(path, was, now)
        if text is not None and path in a and path in b:
            text = _mode_lines(path, a[path], b[path]) + text
        diffs[path] = text and redact(text, secrets)
    return {
        "old": before["release"],
        "new": after["release"] if after else None,
        "files": [
            {
                "path": path,
                "change": "added" if path not in a else "changed" if path in b else "removed",
                "diff": diffs.get(path),
            }
            for path in paths
        ],
        "launch": _launch_changes(before["run"], after["run"] if after else None),
    }


def _launch_changes(old: RunSpec | None, new: RunSpec | None) -> list[LaunchChange]:
    if not old or not new:
        return []
    a, b = (
        {**program_of(spec), "gpu_ids": spec["gpus"], "owner": spec.get("owner")}
        for spec in (old, new)
    )
    return [{"key": key, "old": a[key], "new": b[key]} for key in a if a[key] != b[key]]


def _contents(host: Host, entries: Iterable[FileEntry]) -> dict[str, bytes]:
    hashes = sorted({entry["sha256"] for entry in entries})
    received: list[bytes] = []
    if hashes:
        host.request(requests.CONTENTS, hashes, requests.BYTES.to(received.append))
    return dict(zip(hashes, received, strict=True))


def _mode_lines(path: str, old: FileEntry, new: FileEntry) -> str:
    if old["executable"] == new["executable"]:
        return ""
    return f"{path} is {'now' if new['executable'] else 'no longer'} executable\n"


def _unified(path: str, old: bytes | None, new: bytes | None) -> str | None:
    if b"\0" in (old or b"") + (new or b""):
        return None
    a, b = ((side or b"").splitlines(keepends=True) for side in (old, new))
    if len(a) * len(b) > _MAX_LINE_PAIRS:
        return None
    names = _heading(f"a/{path}", old), _heading(f"b/{path}", new)
    texts = ([line.decode(errors="replace") for line in side] for side in (a, b))
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(next(texts), next(texts), *names)
    )


def _heading(path: str, content: bytes | None) -> str:
    if content is None:
        return "/dev/null"
    return path if path.isprintable() else json.dumps(path, ensure_ascii=False)  # as git quotes
