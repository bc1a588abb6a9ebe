"""The process of one check. It appends each line that the check yields to a file of notes."""

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

from benchmarks.gpu_check.check import CheckFailed, Skipped

SKIP_CODE = 77
_SPARE_SECONDS = 30


def main(order: Path) -> int:
    check, setup, notes_path, seconds = pickle.loads(order.read_bytes())
    signal.alarm(int(seconds) + _SPARE_SECONDS)  # In case the runner is killed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    with notes_path.open("a", buffering=1, encoding="utf-8") as notes:
        try:
            for line in pkgutil.resolve_name(check.function)(setup):
                print(line, file=notes)
        except (Skipped, CheckFailed) as verdict:
            print(verdict, file=notes)
            return SKIP_CODE if isinstance(verdict, Skipped) else 1
        except Exception as error:  # noqa: BLE001 - the report has the traceback
            traceback.print_exc()
            cause = next(filter(str.strip, str(error).splitlines()), "")
            print(f"{type(error).__name__}: {cause[:300]}", file=notes)
            return 1
    return 0


if __name__ == "__main__":
    # An orderly exit would wait for threads that may be stuck in a kernel.
    os._exit(main(Path(sys.argv[1])))
