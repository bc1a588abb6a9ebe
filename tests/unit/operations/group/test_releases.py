"""What the members of a group share when their files are checked."""

from dflashctl import connect

HOSTS = """
groups: {both: [a, b]}
hosts:
  a: {workspace: .a, env: {NODE: first}}
  b: {workspace: .b, env: {NODE: second}}
"""


def test_members_that_differ_only_in_plain_variables_are_checked_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "hosts.yaml").write_text(HOSTS)
    (tmp_path / ".env").touch()
    notices = []
    connect("both", tmp_path / "hosts.yaml", notices.append).check()
    assert [notice.split(": ")[:2] for notice in notices] == [["a", "left out .env"]]
