"""A plot stays readable with many runs, and with one that blew up."""

from xml.etree import ElementTree

import pytest
from rich.console import Console

from dflashctl.views.plot import Layout, Style
from dflashctl.views.plot_image import save_image
from dflashctl.views.plot_terminal import Chart

BLOWN = [(1, 5.0), (2, 4.0), (3, 1e9), (4, 1e308)]


def sweep(runs):
    calm = {f"s-{n}": [(1, 5.0), (3, 3.0), (6, 2 - n / runs)] for n in range(1, runs)}
    return {**calm, "hot": BLOWN}


@pytest.mark.parametrize("log_y", [False, True])
def test_a_run_that_blew_up_leaves_the_axis_and_the_best_are_named(log_y):
    layout = Layout(sweep(200), "eval_loss", Style(log_y, diverged={"hot"}), 6)
    assert (layout.top, layout.heading) == (5, "the 5 lowest of 200")
    assert [*layout.names.values()][::4] == ["s-199 (1.005)", "s-195 (1.025)"]
    assert len(layout.grey) == 195
    assert layout.notes() == {"x": "diverged: hot", "^": "off the axis: hot"}


def test_a_lone_run_is_cut_off_only_if_it_blew_up():
    assert Layout({"hot": BLOWN}, "loss", Style(), 6).top == 15
    assert Layout({"hot": BLOWN}, "loss", Style(log_y=True), 6).top == 1e308
    assert Layout({"spike": [(1, 5), (2, 90), (3, 2)]}, "loss", Style(), 6).top == 90


def test_a_reward_far_above_the_others_is_shown():
    assert Layout(sweep(30), "reward", Style(), 6).top == 1e308
    assert next(iter(Layout(sweep(30), "reward", Style(highest=True), 6).names)) == "hot"


def test_in_a_narrow_terminal_without_colour():
    console = Console(width=50, color_system=None)
    with console.capture() as captured:
        console.print(Chart(sweep(200), "loss", 12, Style(diverged={"hot"})))
    lines = captured.get().splitlines()
    legend, rows = lines[:-11], lines[-11:-1]
    assert legend[0] == "loss, the 5 lowest of 200   * s-199 (1.005)"
    assert legend[-1].endswith("^ off the axis: hot")
    assert [mark for mark in rows[0] if mark in "^x"] == ["^", "x"]
    assert (rows[-1][-1], rows[-3][-1]) == ("*", ".")


@pytest.mark.parametrize(("runs", "log_y"), [(1, False), (6, True), (200, False)])
def test_in_a_file(tmp_path, runs, log_y):
    save_image(tmp_path / "a.svg", sweep(runs), "loss", Style(log_y, diverged={"hot"}))
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"diverged: hot", "off the axis: hot"} < texts
    assert ("hot (NaN)" in texts, "the 8 lowest of 200" in texts) == (runs < 200, runs == 200)
