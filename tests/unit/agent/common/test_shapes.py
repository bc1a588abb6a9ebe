"""The quick check of a curve's points agrees with the check of one point."""

import pytest

from dflashctl.agent.common.shapes import NUMBER, fits


@pytest.mark.parametrize("point", [[1], [1, 2, 3], [1, None], [1, "2"], "12", {1: 2, 3: 4}, 5])
def test_a_curve_with_one_bad_point_does_not_fit(point):
    assert fits([[1, 2.5], [2, 3]], [[NUMBER, NUMBER]])
    assert not fits([[1, 2.5], point], [[NUMBER, NUMBER]])
