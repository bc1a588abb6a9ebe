"""The pattern that is proposed for a log in which no progress was read."""

import re

import pytest

from dflashctl.agent.logs.progress.proposal import propose_pattern
from dflashctl.config.values import parse_progress_pattern


def log(line):
    return "".join(f"{line.format(n=n)}\nchecked 7 files\n" for n in range(8, 13))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("upd {n} of 90 obj 2.{n} wps 1{n}", {"step": "12", "total": "90", "loss": "2.12"}),
        ("2031-01-02 03:04:{n:02} [rank 0] gen={n:4} fitness=0.{n}", {"step": "12"}),
        ("{n} games played (won 3)", {"step": "12"}),
        ("err=1e-{n} | it's round [{n}]", {"step": "12", "loss": "1e-12"}),
        ("17000000{n:02} tick {n},000", {"step": "12,000"}),
    ],
)
def test_the_pattern_reads_the_number_that_rises(line, expected):
    pattern = parse_progress_pattern(propose_pattern(log(line)))
    assert re.search(pattern, line.format(n=12)).groupdict() == expected
    assert len(re.findall(pattern, log(line), re.MULTILINE)) == 5


@pytest.mark.parametrize(
    "line", ["", "03:04:{n:02} ok", "waited {n} s", "retry {n}/20", "idle for {n} seconds"]
)
def test_clocks_and_retries_give_no_pattern(line):
    assert propose_pattern(log(line)) is None
