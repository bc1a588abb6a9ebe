"""The curves that `plot` and `top` draw."""

import time

import pytest

from dflashctl.agent.logs.progress.curves import CurveReader
from dflashctl.agent.logs.progress.extremes import ExtremesReader
from tests.unit.agent.logs.progress.formats import FORMATS, bar, written


def curves(tmp_path, text, points=100):
    (tmp_path / "log").write_bytes(text.encode())
    return CurveReader(lambda: tmp_path / "log", None, points).curves(final=True)


def curve(tmp_path, text):
    return curves(tmp_path, text)["loss"]


def test_a_curve_counts_on_through_epochs(tmp_path):
    text = "".join(bar(n, 3, f"Epoch {e}", f"loss={e}.{n}") for e in (1, 2) for n in range(4))
    assert curve(tmp_path, text) == [(1, 1.1), (2, 1.2), (3, 1.3), (4, 2.1), (5, 2.2), (6, 2.3)]


def test_a_curve_drops_the_steps_that_a_restart_did_again(tmp_path):
    text = "step=1 loss=9\nstep=2 loss=8\nstep=3 loss=7\ndflashctl: restart 1 of 1\nstep=2 loss=6"
    assert curve(tmp_path, text) == [(1, 9), (2, 6)]


def test_a_long_log_gives_a_bounded_curve_from_end_to_end(tmp_path):
    points = curve(tmp_path, "".join(f"step={n} loss={n} {'x' * 400}\n" for n in range(1, 20_001)))
    assert 50 <= len(points) <= 101
    assert (points[0][0] < 500, points[-1][0]) == (True, 20_000)
    assert all(0 <= step - loss < 500 for step, loss in points)


def test_each_metric_has_a_curve_and_an_evaluation_stays_out_of_the_loss(tmp_path):
    text = "step 0: train loss 9.0, val loss 9.5\niter 0: loss 8.0\niter 10: loss 6.0\n"
    text += "step 20: train loss 5.0, val loss 5.5\niter 20: loss 4.0\n"
    found = curves(tmp_path, text)
    assert found["loss"] == found["metrics"]["loss"] == [(0, 8), (10, 6), (20, 4)]
    assert found["metrics"]["val_loss"] == [(0, 9.5), (20, 5.5)]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_curve_ends_at_the_trackers_step(tmp_path, form):
    assert curve(tmp_path, written(form, range(11, 18)))[-2:] == [(16, 2.16), (17, 2.17)]


def test_a_curve_of_batches_that_start_over_goes_on_to_the_right(tmp_path):
    text = "".join(f"Epoch {e} [{n}/30] loss {e}.5\n" for e in (1, 2, 4) for n in (10, 30))
    assert [step for step, _ in curve(tmp_path, text)] == [10, 30, 40, 60, 100, 120]


def test_a_growing_log_is_read_once(tmp_path):
    reader = CurveReader(lambda: tmp_path / "log", None, 100)
    for text in ("step=1 loss=3\nstep=2 lo", "ss=2\n", ""):
        with open(tmp_path / "log", "a") as file:
            file.write(text)
        points = reader.curves()["loss"]
    assert points == [(1, 3), (2, 2)]


def test_a_flood_costs_bounded_time_and_its_end_is_read(tmp_path):
    with open(tmp_path / "log", "wb") as file:
        file.write(b"step=1 loss=3\n")
        file.seek(1 << 30)
        file.write(b"\nstep=2 loss=2\n")
    started = time.process_time()
    assert CurveReader(lambda: tmp_path / "log", None, 100).curves()["loss"] == [(1, 3), (2, 2)]
    assert time.process_time() - started < 1


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_the_numbers_in_a_traceback_reach_no_curve_and_rank_no_run(tmp_path, prefix):
    lines = ["Traceback (most recent call last):", *['  File "t.py", line 9, in f', "    f()"] * 50]
    lines += ['  File "t.py", line 3, in f', "    if lr==3e-2: raise ValueError(why)"]
    lines += ["ValueError: step=3 loss=0.01 is too good to be true"]
    error = "".join(f"{prefix}{line}\n" for line in lines)
    found = curves(tmp_path, f"step=1 loss=3\nstep=2 loss=2\n{error}step=4 loss=1\n")
    assert (found["loss"], [*found["metrics"]]) == ([(1, 3), (2, 2), (4, 1)], ["loss"])
    reader = ExtremesReader(lambda: tmp_path / "log", None)
    reader.catch_up()
    assert reader.extremes == {"loss": [1, 3]}
