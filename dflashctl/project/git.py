"""The commit that a release comes from."""

import os
import subprocess
from collections.abc import Container
from pathlib import Path

from dflashctl.agent.common.messages import GitState


def git(folder: Path, *arguments: str) -> str:
    """Return git's output, or "" if there is no git or no repository."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
    except OSError:
        return ""
    return os.fsdecode(done.stdout) if done.returncode == 0 else ""


def git_state(root: Path, files: Container[str]) -> GitState | None:
    """Return the commit. It is dirty if one of `files` differs, or a tracked file is gone."""
    head = git(root, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()
    if len(head) != 2:
        return None
    changes = git(root, "diff", "HEAD", "--relative", "--no-renames", "--name-status", "-z")
    words = changes.split("\0")
    others = git(root, "ls-files", "--others", "--exclude-standard", "-z").split("\0")
    dirty = "D" in words[::2] or any(path in files for path in [*words[1::2], *others])
    return {"commit": head[0], "branch": None if head[1] == "HEAD" else head[1], "dirty": dirty}
