"""The schema agrees with the loader, and what `init` writes suits both."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from dflashctl import connect
from dflashctl.agent.common.errors import UsageError
from dflashctl.config.schema import SCHEMA_FILE
from dflashctl.config.settings import Settings
from dflashctl.config.template import hosts_yaml

SCHEMA = json.loads(SCHEMA_FILE.read_text())
VALIDATOR = Draft7Validator(SCHEMA)
GOOD = [
    *("container: 200", 'container: "200"', "container:", "stop_timeout: 8m", "stop_timeout: 0"),
    *("stall_after: 1.5 H", "files: a.py", "files: [a, 2024]", "sudo: yes", 'sudo: "True"'),
    *("sudo: 1", "transport: OpenSSH", "env: {A: 1, B: no, C: null}", "project: 2024"),
    *("links: {data: /data}", "restarts: '3'", "clear: []", "command: true"),
]
BAD = [
    *("contaner: 200", "container: 7", "container: two", "stop_timeout: soon", "stall_after: 0"),
    *("transport: telnet", "sudo: maybe", "env: {1A: x}", "env: [A]", "files: [[a]]"),
    *("restarts: -1", "command: [a]", "command: ''", "links: data"),
]


def loads(path, text):
    path.write_text(text)
    try:
        connect(config=path)
    except UsageError:
        return False
    return True


def test_the_shipped_schema_is_valid_and_describes_every_setting():
    Draft7Validator.check_schema(SCHEMA)
    for name in Settings.model_fields:
        assert SCHEMA["definitions"][name]["description"].count(". Default: ") == 1


@pytest.mark.parametrize("line", GOOD + BAD)
def test_the_schema_and_the_loader_agree(line, tmp_path):
    for text in (f"{line}\nhosts:\n  a:\n", f"default: a\nhosts:\n  a:\n    {line}\n"):
        assert loads(tmp_path / "hosts.yaml", text) == (line in GOOD)
        assert VALIDATOR.is_valid(yaml.safe_load(text)) == (line in GOOD)


def test_whole_files():
    VALIDATOR.validate(yaml.safe_load((Path(__file__).parents[3] / "hosts.yaml").read_text()))
    VALIDATOR.validate({"hosts": {"a": {}, "b": None}, "groups": {"all": ["a", "b"]}})
    assert not VALIDATOR.is_valid({"hosts": {"a": {}}, "groups": ["a"]})
    assert not VALIDATOR.is_valid({"hosts": {}})


@settings(deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1))
@example("null")
@example("no")
@example("~")
@example("...")
@example("a - b ")
@example("a: b # c\n'd' \"e\" ${F}\u2028")
@example(".5")
def test_a_users_text_stays_text(tmp_path_factory, text):
    written = hosts_yaml("no", Settings(command=text, python=text), [text])
    path = tmp_path_factory.getbasetemp() / "hosts.yaml"
    path.write_bytes(written.encode())
    host = connect(config=path).config
    assert (host.name, host.settings.command, host.python) == ("no", text, text)
    assert yaml.safe_load(written) == {
        "command": text,
        "files": [text],
        "protect_runs": True,
        "hosts": {"no": {"python": text}},
    }
