import pytest

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.devices import assign_gpus
from trainer.utils.errors import InputError


def test_a_nodes_gpus_are_dealt_to_its_ranks(monkeypatch):
    monkeypatch.setattr("trainer.devices._gpu_count", lambda: 8)
    lists = Settings(target_devices=("cuda:0", "cpu"), drafter_devices=("cuda:1", "cuda:3"))
    second = assign_gpus(lists, RankEnv(3, 4, 1, 2))
    assert second.target_devices == ("cuda:4", "cpu")
    assert second.drafter_devices == ("cuda:5", "cuda:7")
    assert assign_gpus(Settings(), RankEnv(5, 8, 5, 8)).target_devices == ("cuda:5",)
    split = assign_gpus(Settings(target_devices=("cuda:0+cuda:1",)), RankEnv(1, 4, 1, 4))
    assert split.target_devices == ("cuda:2+cuda:3",)
    with pytest.raises(InputError, match=r"a rank has no cuda:3: .* so each has 2"):
        assign_gpus(lists, RankEnv(0, 4, 0, 4))
    with pytest.raises(InputError, match="9 ranks share 8 CUDA"):
        assign_gpus(Settings(), RankEnv(0, 9, 0, 9))
