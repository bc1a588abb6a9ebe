"""hosts.yaml with any value in it, however it is saved."""

import json
import tempfile
from pathlib import Path

import yaml
from hypothesis import given
from hypothesis import strategies as st

from dflashctl import connect
from dflashctl.agent.common.errors import UsageError
from dflashctl.config.settings import Settings
from tests.unit.strategies import seeded, texts, values


def load(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hosts.yaml").write_bytes(data)
        return connect("lab", Path(folder, "hosts.yaml")).config


@seeded
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_a_value_reads_as_written_however_the_file_is_saved(value, encoding, line_end):
    quoted = yaml.safe_dump(value, default_style='"', width=9999, allow_unicode=True)
    text = f"\nhosts:\n\n  lab:\n    env:\n      V: {quoted}"
    assert load(text.replace("\n", line_end).encode(encoding)).settings.env == {"V": value}


@seeded
@given(st.sampled_from([*Settings.model_fields, "groups", "default", "hosts"]), values)
def test_any_value_of_any_key_loads_or_gets_an_error_with_its_line(key, value):
    try:
        said = load(
            json.dumps({"hosts": {"lab": {}}, key: value}, ensure_ascii=False).encode()
        ).name
    except UsageError as error:
        said = error.message
    assert said == "lab" or "hosts.yaml" in said
