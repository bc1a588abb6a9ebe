"""What `--help` shows, for every command."""

import re

import pytest
from typer.testing import CliRunner

from dflashctl.cli import COMMANDS
from dflashctl.cli.app import build_app

NAMES = [name for names in COMMANDS.values() for name in names]
PYTHON_TYPE = re.compile(r"<(bool|str|int|float|path|list\[\S*)>", re.IGNORECASE)


def help_of(*command):
    result = CliRunner().invoke(build_app(command), [*command, "--help"], env={"COLUMNS": "200"})
    assert result.exit_code == 0
    return re.sub(r"\x1b\[[\d;]*m", "", result.output)


@pytest.mark.parametrize("command", [(), *zip(NAMES)], ids=" ".join)
def test_no_help_shows_a_python_type(command):
    text = help_of(*command)
    assert "--verbose" in text
    assert PYTHON_TYPE.findall(text) == []


def test_an_option_still_names_its_value():
    assert re.search(r"--host +-H +NAME ", help_of("status"))


def test_the_first_panel_of_commands_has_only_the_four_main_ones():
    first = help_of().split("╭")[2]
    assert re.findall(r"(?m)^│ (\w+)", first) == ["deploy", "launch", "watch", "gpus"]
