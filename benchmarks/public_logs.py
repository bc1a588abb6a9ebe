"""Grade `diagnose FILE` on labelled logs: `python -m benchmarks.public_logs FOLDER`.

The folder's expected.json maps the name of each log to its labels:

- `healthy`: whether no finding may be an error.
- `step` and `loss`, for a healthy log: the last true values. Null is not graded.
- `cause`, for a failure: text that the first error's message holds, in any letter case.
- `kind`, for a failure: the id of the first error. Null and `exception` name no family,
  and are not graded.
"""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dflashctl.agent.logs.failures import errors_in
from dflashctl.operations.diagnose import diagnose_file

CHECKS = ("no false alarm", "failure seen", "cause shown", "family named", "step and loss")


class Grade(NamedTuple):
    check: str
    passed: bool
    detail: str


def grades(log: Path, labels: Mapping[str, Any]) -> Iterator[Grade]:
    result = diagnose_file(log)
    first = next(iter(errors_in(result["findings"])), None)
    got = f"{first['id']}: {first['message'][:200]}" if first else "no error"
    if labels["healthy"]:
        yield Grade("no false alarm", not first, got)
        wanted = [labels.get("step"), labels.get("loss")]
        read = [result["progress"]["step"], result["progress"]["loss"]]
        if wanted != [None, None]:
            yield Grade("step and loss", all(map(agrees, wanted, read)), f"{read}, not {wanted}")
        return
    yield Grade("failure seen", bool(first), got)
    if cause := labels.get("cause"):
        shown = bool(first and cause.lower() in first["message"].lower())
        yield Grade("cause shown", shown, f"no {cause!r} in {got}")
    if (kind := labels.get("kind")) not in (None, "exception"):
        yield Grade("family named", bool(first and first["id"] == kind), f"not {kind} but {got}")


def agrees(wanted: float | None, read: float | None) -> bool:
    return wanted is None or (read is not None and math.isclose(wanted, read))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    graded = [(name, one) for name in expected for one in grades(folder / name, expected[name])]
    for check in CHECKS:
        own = [(name, one) for name, one in graded if one.check == check]
        misses = [f"  {name}: {one.detail}" for name, one in own if not one.passed]
        passed = len(own) - len(misses)
        if own:
            print(f"{check}: {passed} of {len(own)} ({passed / len(own):.0%})", *misses, sep="\n")


if __name__ == "__main__":
    main()
