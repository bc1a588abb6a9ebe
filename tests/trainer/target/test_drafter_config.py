import pytest
import torch

from tests.trainer import tiny
from trainer.config.settings import Settings
from trainer.target.drafter_config import default_layer_ids, drafter_config
from trainer.target.loading import Target


@pytest.mark.parametrize(
    ("target_depth", "drafter_depth", "ids"),
    [(36, 5, (1, 9, 17, 25, 33)), (30, 1, (15,)), (6, 5, (1, 2, 3)), (2, 5, (0,)), (2, 1, (0,))],
)
def test_default_taps(target_depth, drafter_depth, ids):
    assert default_layer_ids(target_depth, drafter_depth) == ids


@pytest.mark.parametrize(("rows", "mask"), [(260, 3), (264, 260)])
def test_the_mask_is_a_spare_row_or_else_a_reserved_token(tmp_path, rows, mask):
    target = Target(str(tiny.make_target(tmp_path, vocab_size=rows)), torch.float32)
    assert drafter_config(target, Settings()).mask_token_id == mask


def test_the_mask_never_falls_back_to_pad_eos_or_a_template_token(job, tmp_path, capsys):
    assert job.run(target=tiny.make_target(tmp_path / "t", special=tiny.SPECIAL[:3])) == 2
    assert "no spare or reserved token" in capsys.readouterr().err
