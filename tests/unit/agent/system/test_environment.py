import os

import pytest

from dflashctl.agent.system.environment import job_environment

PLACE = {"in_container": False, "workspace": "w", "project_root": None}
UTF8 = {"LANG": "C.UTF-8"}


@pytest.mark.parametrize(
    ("inherited", "chosen", "expected"),
    [
        ({}, {}, UTF8),
        ({"LC_CTYPE": "C.UTF-8"}, {}, UTF8),
        ({"LANG": "xx_XX.UTF-8", "LC_TIME": "yy_YY", "LC_CTYPE": "UTF-8"}, {}, UTF8),
        ({"LANG": "C", "LC_ALL": "xx_XX.UTF-8"}, {}, UTF8),
        ({"LANG": "POSIX", "LC_PAPER": "xx_XX"}, {}, {"LANG": "POSIX", "LC_PAPER": "C.UTF-8"}),
        ({"LC_ALL": "C", "LC_TERMINAL": "x"}, {}, UTF8 | {"LC_ALL": "C", "LC_TERMINAL": "x"}),
        ({"LC_ALL": "C.UTF-8"}, {"LANG": "xx_XX"}, {"LANG": "xx_XX"}),
        ({"LC_ALL": "C.UTF-8"}, {"LC_TIME": "xx_XX"}, UTF8 | {"LC_TIME": "xx_XX"}),
        ({}, {"LC_ALL": "xx_XX"}, UTF8 | {"LC_ALL": "xx_XX"}),
    ],
)
def test_the_locale_exists_or_is_the_users_choice(monkeypatch, inherited, chosen, expected):
    monkeypatch.setattr(os, "environ", {"HOME": "/", **inherited})
    env = job_environment({"env": chosen}, None, PLACE)
    assert {name: env[name] for name in env if name.startswith(("LANG", "LC_"))} == expected
