import os
import sys
import traceback

from trainer.cli import main
from trainer.utils import log, signals

if __name__ == "__main__":
    signals.install()
    try:
        code = main(sys.argv[1:])
    except Exception:  # noqa: BLE001 - so that every failure takes the exit below
        log.failure(traceback.format_exc().rstrip())
        code = 1
    if code:
        # After a failure or a stop, a thread may still be inside a kernel. An orderly shutdown
        # of the interpreter could then hang or abort, and everything that matters is on disk.
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)
