import pytest

from dflashctl import UsageError
from dflashctl.config.owner import owner_name


def test_the_name_stays_on_another_network_and_can_be_set(monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setenv("DFLASHCTL_OWNER", "")
    monkeypatch.setattr("socket.gethostname", lambda: "laptop.cafe.example.com")
    assert owner_name() == "alice@laptop"
    monkeypatch.setenv("DFLASHCTL_OWNER", "Alice Ü")
    assert owner_name() == "Alice Ü"
    monkeypatch.setenv("DFLASHCTL_OWNER", "alice\x1b[2J")
    with pytest.raises(UsageError, match="DFLASHCTL_OWNER"):
        owner_name()
