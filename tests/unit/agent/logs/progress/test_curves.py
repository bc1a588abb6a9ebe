"""The curves that `plot` and `top` draw."""

from dflashctl.agent.logs.progress.curves import CurveReader
from tests.unit.agent.logs.progress.test_progress import bar


def curve(tmp_path, text, points=100):
    (tmp_path / "log").write_bytes(text.encode())
    return CurveReader(lambda: tmp_path / "log", None, points).curves(final=True)["loss"]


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
