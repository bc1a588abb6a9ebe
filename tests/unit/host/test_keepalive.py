import pytest

from dflashctl.config.values import Destination
from dflashctl.host.ssh.config import SshTarget


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", (5, 4)),
        ("ServerAliveInterval 2", (2, 3)),
        ("ServerAliveInterval 60", (5, 4)),
        ("ServerAliveInterval 1\nServerAliveCountMax 1000", (5, 4)),
        ("ServerAliveInterval 1\nServerAliveCountMax 0", (5, 4)),  # ssh would never give up
    ],
)
def test_the_users_keepalive_counts_only_if_it_is_quicker(tmp_path, lines, expected):
    (tmp_path / "config").write_text(lines)
    target = SshTarget.resolve(Destination.parse("pve.example.com"), tmp_path / "config")
    assert target.keepalive() == expected
