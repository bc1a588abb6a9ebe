import resource

from dflashctl.agent.system import surroundings


def test_a_huge_hard_limit_on_open_files_is_not_taken_in_full(monkeypatch):
    """No process here may raise its hard limit that far, so only the request is checked."""
    asked = []
    monkeypatch.setattr(surroundings, "_reset_signals", lambda: None)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 2**30 - 8))
    monkeypatch.setattr(resource, "setrlimit", lambda *arguments: asked.append(arguments))
    surroundings.prepare_command()
    assert asked == [(resource.RLIMIT_NOFILE, (2**20, 2**30 - 8))]
