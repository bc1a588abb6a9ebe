"""The entry point of a stored agent: a supervisor, a queue worker, the unit, or a clean-up."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

_MODULES = {
    "supervise": ".supervisor.main",
    "wait": ".launch.queue_worker",
    "unit": ".resume.boot",
    "scratch": ".launch.scratch",
}


def main() -> None:
    archive, mode, argument = sys.argv
    importlib.import_module(_MODULES[mode], __package__).main(Path(archive), argument)
