import re

from tests.trainer import tiny
from trainer.config.settings import FIELDS


def test_the_manual_lists_every_setting():
    section = (tiny.ROOT / "docs/trainer/settings.md").read_text()
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(FIELDS)
