"""The report: a text file that is rewritten after each check, and the same lines on stdout."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

OK, SKIPPED, FAILED, NOT_RUN = "ok", "skipped", "FAILED", "not run"
_LOG_LINES = 200


@dataclass(frozen=True)
class Result:
    verdict: str = NOT_RUN
    seconds: float = 0.0
    notes: Sequence[str] = ()
    log: str = ""

    def summary(self, name: str) -> str:
        # The trainer's own warnings say when a part has fallen back to the reference.
        warnings = [line for line in self.log.splitlines() if line.startswith("warning: ")]
        lines = "\n".join(["", *dict.fromkeys(warnings), *self.notes])
        return f"{self.verdict:8} {name} ({self.seconds:.0f} s)" + textwrap.indent(lines, " " * 11)


class Report:
    def __init__(self, path: Path, header: Sequence[str], names: Sequence[str]) -> None:
        self._path, self._header = path, "\n".join(header)
        self._results = dict.fromkeys(names, Result())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        self._write()
        print(f"{self._header}\nwriting {path}\n", flush=True)

    @property
    def passed(self) -> bool:
        return not self._unproven()

    def add(self, name: str, result: Result) -> None:
        self._results[name] = result
        self._write()
        print(result.summary(name), flush=True)

    def finish(self) -> None:
        print(f"\n{self._totals()}\nthe report is in {self._path}", flush=True)

    def _unproven(self) -> list[str]:
        return [name for name, x in self._results.items() if x.verdict in (FAILED, NOT_RUN)]

    def _totals(self) -> str:
        counts = Counter(result.verdict for result in self._results.values())
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        if names := " ".join(self._unproven()):
            totals += (
                f"\nto run those again, with more time: scripts/gpu-check --minutes 20 {names}"
            )
        return totals

    def _write(self) -> None:
        summaries = "\n".join(result.summary(name) for name, result in self._results.items())
        logs = [
            "\n".join([f"--- the end of the output of {name}", *x.log.splitlines()[-_LOG_LINES:]])
            for name, x in self._results.items()
            if x.verdict == FAILED
        ]
        text = "\n\n".join([self._header, summaries, self._totals(), *logs])
        self._path.write_text(text + "\n", "utf-8")
