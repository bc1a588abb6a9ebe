import pytest

from trainer.cli import COMMANDS, main
from trainer.config.settings import FIELDS, flag, parse


@pytest.mark.parametrize("verb", COMMANDS)
def test_help_has_each_settings_own_description(verb, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    for name in COMMANDS[verb].optional:
        about = FIELDS[name].metadata
        assert f"{flag(name)} {about['metavar']} {about['help']}" in shown


def test_every_optional_setting_states_one_default_and_a_literal_one_parses_back():
    for name in {name for command in COMMANDS.values() for name in command.optional}:
        _, default = FIELDS[name].metadata["help"].split(" Default: ")
        if FIELDS[name].default not in (None, ()):
            assert parse(name, default.removesuffix(".").strip("`")) == FIELDS[name].default
