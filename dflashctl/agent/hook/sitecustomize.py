"""Each Python of a job loads this as `sitecustomize`, unless `python_hook` is false.

It starts the hook, which is stored beside it as one package with a name that no job uses. The job's
Python may be older than the agent's, and nothing here may break it. The hook runs on Python 3.7 and
later, and imports little, since every Python of the job waits for it.
"""

import os
import sys

PACKAGE = "_dflashctl_hook"


def _start() -> None:
    try:  # noqa: SIM105 - contextlib is slow to import
        __import__(PACKAGE + ".process", fromlist=["install"]).install()
    except Exception:  # noqa: BLE001 - the job runs without the hook
        pass


def _step_aside() -> None:
    """Restore sys.path, and load the `sitecustomize` that this one hides."""
    folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
    _step_aside()
