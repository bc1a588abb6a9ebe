"""The layout of a workspace, and the project that it belongs to."""

from __future__ import annotations

import os
import stat
import time
from pathlib import Path

from ..common.errors import HostError, UsageError
from ..common.files import read_record, unused_path, write_record
from ..common.messages import Place
from ..system.locks import locked
from ..system.paths import host_path


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tags = root / "runs"
        self.old_logs = root / "logs"
        self.saved = root / "saved"
        self.private = root / ".dflashctl"
        self.objects = self.private / "objects"
        self.releases = self.private / "releases"
        self.records = self.private / "records"
        self.queue = self.private / "queue"
        self.checkouts = self.private / "checkouts"
        self.agents = self.private / "agents"
        self.inbox = self.private / "inbox"
        self._identity = self.private / "workspace.json"

    @classmethod
    def open(cls, place: Place) -> Workspace:
        """Open this project's workspace, which need not exist yet."""
        workspace = cls(host_path(place["workspace"], place))
        workspace._check_owner(place["project"])
        return workspace

    @classmethod
    def of_agent(cls, archive: Path) -> Workspace:
        """Return the workspace that stores this copy of the agent."""
        return cls(archive.parents[2])

    def create(self, place: Place) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        self.private.mkdir(mode=0o700, exist_ok=True)
        with locked(self.private, lambda: None):
            self._check_owner(place["project"])
            self.private.chmod(0o700)  # a copy or a restore may have loosened its mode
            for folder in (self.objects, self.releases, self.records, self.inbox):
                folder.mkdir(exist_ok=True)
            if self._identity.exists():
                return
            if place["project_root"] and Path(place["project_root"]) in self.root.parents:
                with open(self.root / ".gitignore", "a") as ignore:
                    ignore.write("\n*\n")
            write_record(self._identity, {"project": place["project"]})

    def permission_warning(self) -> str | None:
        """Return a warning if another user could replace the workspace's folders."""
        info = self.root.stat()
        if info.st_mode & stat.S_IWOTH and not info.st_mode & stat.S_ISVTX:
            return f"any user can replace what is in {self.root}: run `chmod +t` on it"
        if info.st_uid not in (0, os.getuid()):
            return f"{self.root} is another user's, who can replace what is in it"
        return None

    def tag_folder(self, tag: str) -> Path:
        return self.tags / tag

    def log(self, tag: str) -> Path:
        return self.root / f"train_{tag}.log"

    def new_saved_folder(self, name: str) -> Path:
        """Return an unused path under saved/, for files that would otherwise be lost."""
        return unused_path(self.saved, f"{name}.{time.strftime('%Y%m%d-%H%M%S')}")

    def _check_owner(self, project: str) -> None:
        if self.private.exists() and self.private.stat().st_uid != os.getuid():
            raise HostError(
                f"the workspace {self.root} belongs to another user",
                "connect as that user, or set `workspace` to a folder of your own",
            )
        identity = read_record(self._identity)
        if identity and identity["project"] != project:
            raise UsageError(
                f"the workspace {self.root} belongs to the project {identity['project']!r}, "
                f"not {project!r}",
                f"set another `workspace`; or, if it is the same project in another folder, "
                f"set `project: {identity['project']}`",
            )
