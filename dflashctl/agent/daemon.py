"""What tmux runs: the stored archive, with one of the agent's long-lived modes and a run's id."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

_MODULES = {"supervise": ".supervisor.main", "wait": ".launch.queue_worker"}


def main() -> None:
    archive, mode, run_id = sys.argv
    importlib.import_module(_MODULES[mode], __package__).main(Path(archive), run_id)
