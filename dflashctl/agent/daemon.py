"""The entry point of a stored agent: a supervisor, a queue worker, the unit, or a clean-up."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType

from .bootstrap import Importer

_MODULES = {
    "supervise": ".supervisor.main",
    "wait": ".launch.queue_worker",
    "unit": ".resume.boot",
    "scratch": ".launch.scratch",
}


def main() -> None:
    archive, mode, argument = sys.argv
    _load(Path(archive), mode).main(Path(archive), argument)


def _load(archive: Path, mode: str) -> ModuleType:
    """Use the agent's cached bytecode, since compiling would be most of a run's start."""
    if mode == "unit":  # it runs from a link, which does not name its version
        return importlib.import_module(_MODULES[mode], __package__)
    importer = Importer(str(archive.parents[2]), archive.stem)
    sys.meta_path.insert(0, importer)  # type: ignore[arg-type]
    module = importlib.import_module(_MODULES[mode], __package__)
    importer.save()
    del sys.meta_path[0]
    return module
