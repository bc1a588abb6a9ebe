"""The layout of a workspace, and the project that it belongs to."""

from __future__ import annotations

import os
import time
from pathlib import Path

from ..common.errors import HostError, UnmappedOwner, UsageError
from ..common.files import read_record, unused_path, write_record
from ..common.messages import Place
from ..system.id_map import is_open_to_all, unmapped_owner
from ..system.locks import locked
from ..system.paths import host_path
from . import formats


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.tags = root / "runs"
        self.old_logs = root / "logs"
        self.data = root / "data"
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
        if error := self.unmapped_root():
            return f"{error.message}; {error.hint}"
        owner = self.root.stat().st_uid
        if is_open_to_all(self.root):
            run = "run" if os.getuid() in (0, owner) else "ask its owner to run"
            return f"any user can replace what is in {self.root}: {run} `chmod +t` on it"
        if owner not in (0, os.getuid()):
            return f"{self.root} is another user's, who can replace what is in it"
        return None

    def unmapped_root(self) -> UnmappedOwner | None:
        """Return the error for a root that others control, and only the Proxmox host can repair."""
        if not self.root.exists() or self.root.stat().st_uid == os.getuid():
            return None
        return unmapped_owner(self.root, f"others can replace what is in {self.root}")

    def tag_folder(self, tag: str) -> Path:
        return self.tags / tag

    def log(self, tag: str) -> Path:
        return self.root / f"train_{tag}.log"

    def new_saved_folder(self, name: str) -> Path:
        """Return an unused path under saved/, for files that would otherwise be lost."""
        return unused_path(self.saved, f"{name}.{time.strftime('%Y%m%d-%H%M%S')}")

    def _check_owner(self, project: str) -> None:
        if self.private.exists() and self.private.stat().st_uid != os.getuid():
            problem = f"the workspace {self.root} belongs to another user"
            # A workspace that was copied or restored on the host has that owner throughout.
            raise unmapped_owner(self.private, problem, tree=self.root) or HostError(
                problem, "connect as that user, or set `workspace` to a folder of your own"
            )
        identity = read_record(self._identity, shape=formats.WORKSPACE)
        if identity and identity["project"] != project:
            raise UsageError(
                f"the workspace {self.root} belongs to the project {identity['project']!r}, "
                f"not {project!r}",
                f"set another `workspace`; or, if it is the same project in another folder, "
                f"set `project: {identity['project']}`",
            )
