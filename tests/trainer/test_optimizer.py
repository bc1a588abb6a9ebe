import pytest

from trainer.optimizer import Schedule


def test_the_rate_rises_then_follows_a_cosine():
    rates = [Schedule(9, 2.0, 0.2).rate(step) for step in range(1, 10)]
    assert rates[:2] == [1.0, 2.0]
    assert rates[5] == pytest.approx(1.0)
    assert rates[1:] == sorted(rates[1:], reverse=True)
    assert 0 < rates[-1] < 0.1
