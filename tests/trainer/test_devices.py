import pytest

from trainer.config.rank_env import Place
from trainer.config.settings import Settings
from trainer.devices import on_own_cards
from trainer.utils.errors import InputError


def test_a_nodes_cards_are_dealt_to_its_ranks(monkeypatch):
    monkeypatch.setattr("trainer.devices._visible_cards", lambda: 8)
    lists = Settings(target_devices=("cuda:0", "cpu"), drafter_devices=("cuda:1", "cuda:3"))
    second = on_own_cards(lists, Place(3, 4, 1, 2))
    assert second.target_devices == ("cuda:4", "cpu")
    assert second.drafter_devices == ("cuda:5", "cuda:7")
    assert on_own_cards(Settings(), Place(5, 8, 5, 8)).target_devices == ("cuda:5",)
    with pytest.raises(InputError, match=r"a rank has no cuda:3: .* so each has 2"):
        on_own_cards(lists, Place(0, 4, 0, 4))
    with pytest.raises(InputError, match="9 ranks share 8 CUDA"):
        on_own_cards(Settings(), Place(0, 9, 0, 9))
