import pytest

from dflashctl.agent.common.errors import DflashctlError
from dflashctl.agent.system.env_file import read_env_file, secrets_in

TEXT = """# tokens
export A=one # a comment

B = "two \\"words\\" # $HOME"
C='line one
line two'  # a key
D=a#b=c
E=
F= # nothing
"""
EXPECTED = {
    "A": "one",
    "B": 'two "words" # $HOME',
    "C": "line one\nline two",
    "D": "a#b=c",
    "E": "",
    "F": "",
}


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.strip().encode()],
    ids=["clean", "BOM and CRLF", "no last line end"],
)
def test_it_reads_as_people_save_it(tmp_path, data):
    (tmp_path / "env").write_bytes(data)
    assert read_env_file(tmp_path / "env") == EXPECTED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"A=1\nhunter2-secret\n", "line 2 "),
        (b'A="hunter2-secret\n', "line 1 "),
        (b"A='hunter2'secret\n", "line 1 "),
        (b"A=hunter2\0\n", "line 1 "),
        ("A=hunter2".encode("utf-16"), "not UTF-8"),
        (b"A=hunter2" + b" " * 1_000_000, "at most 1 MB"),
    ],
    ids=["no name", "open quote", "after a quote", "NUL", "UTF-16", "large"],
)
def test_a_bad_file_is_named_and_never_quoted(tmp_path, data, cause):
    (tmp_path / "env").write_bytes(data)
    with pytest.raises(DflashctlError, match=cause) as raised:
        read_env_file(tmp_path / "env")
    assert "hunter2" not in raised.value.message


def test_a_superseded_value_and_those_around_a_bad_line_are_still_masked(tmp_path):
    (tmp_path / "env").write_bytes(b"A=old\nA=new\nB two\n# caf\xe9\nC=last\nD='open")
    assert secrets_in(tmp_path / "env") == ["old", "new", "last"]
