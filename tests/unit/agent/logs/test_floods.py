"""A flood of caught errors is skimmed, and its findings are those of a full reading."""

import json
from dataclasses import asdict

import pytest

from dflashctl.agent.logs import floods
from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import diagnose
from dflashctl.agent.logs.search import Search
from dflashctl.agent.logs.tracebacks import Tracebacks
from tests.unit.agent.logs.test_diagnosis import FX, OOM, crash, steps


def flood(first, count, stepping=True):
    numbers = range(first, first + count)
    caught = (crash(f"ValueError: row {n}").replace("go()", "log(step=0, loss=9)") for n in numbers)
    lines = (f"step={n} loss=2.5\n" * stepping for n in numbers)
    return "".join(map(str.__add__, caught, lines))


def read(text, lines_in_a_piece):
    analyzer, lines = LogAnalyzer(), text.splitlines(keepends=True)
    for start in range(0, len(lines), lines_in_a_piece):
        analyzer.feed("".join(lines[start : start + lines_in_a_piece]))
    return analyzer


@pytest.fixture(autouse=True)
def early_floods(monkeypatch):
    monkeypatch.setattr(floods, "FLOOD_LINES", 200)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (flood(400, 300) + steps(1, 9), []),
        (crash(FX, thread="a") + flood(400, 300) + steps(1, 9), ["fx-trace-race"]),
        (crash(OOM, "[rank1]: ") + flood(400, 300) + steps(1, 9), ["cuda-oom"]),
        ("The fast path is not available\n" + flood(400, 300) + steps(1, 9), ["slow-path"]),
        (flood(400, 300) + crash(OOM) + "closing\n" * 100, ["cuda-oom"]),
        (flood(400, 300, stepping=False), ["exception"]),
        ("CUDA out of memory at row 7\n" * 1500, ["cuda-oom"]),
        ("dflashctl: restart 1 of 3\n" + crash(OOM) + "closing\n" * 1500, ["cuda-oom"]),
    ],
    ids=["survived", "thread", "rank", "warning", "crash", "stuck", "known", "restart"],
)
def test_skimming_changes_no_finding(rest, expected):
    text = flood(100, 300) + rest  # which begins in the part of its piece that is skimmed
    skimmed, whole = read(text, 1200), read(text, 100)
    assert [found["id"] for found in diagnose(skimmed)] == expected
    assert diagnose(skimmed) == diagnose(whole)
    assert (skimmed.lines, skimmed.tracker.step) == (whole.lines, whole.tracker.step)


def test_most_of_a_flood_is_not_read_and_little_of_it_is_kept():
    analyzer = read(flood(1, 4000, stepping=False), 4000)
    assert analyzer.errors.lines_noted < 6000
    assert len(json.dumps(asdict(analyzer.errors))) < 60_000
    assert diagnose(analyzer)[0]["line"] == 4


def test_a_search_passes_over_a_flood_and_keeps_a_traceback_whole(tmp_path, monkeypatch):
    deep = crash("KeyError: needle").replace("    go()\n", "    go()\n" * 1500)
    log, placed, place = tmp_path / "log", [], Tracebacks.place
    # The first piece of the log ends among the frames.
    log.write_text(flood(1, 2300, stepping=False)[: (1 << 18) - 6000].rpartition("Trace")[0] + deep)
    monkeypatch.setattr(Tracebacks, "place", lambda *args: placed.append(1) or place(*args))
    assert Search(lambda: log, ["needle"], until="needle").history(1) == deep.splitlines()
    assert len(placed) < 4000
