"""The entry point that tmux runs: a run's supervisor, or the worker of a queued launch."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

_MODULES = {"supervise": ".supervisor.main", "wait": ".launch.queue_worker"}


def main() -> None:
    archive, mode, run_id = sys.argv
    importlib.import_module(_MODULES[mode], __package__).main(Path(archive), run_id)
