import pytest

from dflashctl import connect
from dflashctl.operations.init import InitOptions, init

CONTAINER = {"ssh": "pve.example.com", "container": 200}


def place_of(folder, **options):
    folder.mkdir(exist_ok=True)
    init(InitOptions(folder / "hosts.yaml", **options))
    config = connect(config=folder / "hosts.yaml").config
    assert config.settings.protect_runs
    return config.workspace, config.settings.session


@pytest.mark.parametrize("host", [CONTAINER, {"ssh": "gpu.example.com"}])
def test_no_two_projects_get_the_same_place_or_the_default_ones(tmp_path, host):
    names = ["a.b", "a-b", "a b", "train", "runs", "模型", "数据", "x" * 99, "x" * 100, "010"]
    workspaces, sessions = zip(*(place_of(tmp_path / name, **host) for name in names), strict=True)
    assert len({*workspaces, "/workspace"}) == len({*sessions, "train"}) == len(names) + 1


def test_a_new_file_for_the_same_host_keeps_the_place_where_the_runs_are(tmp_path):
    (tmp_path / "hosts.yaml").write_text("hosts: {lab: {ssh: pve.example.com, container: 200}}")
    assert place_of(tmp_path, force=True, **CONTAINER) == ("/workspace", "train")
    elsewhere = place_of(tmp_path, force=True, ssh="pve.example.com", container=201)
    assert elsewhere[0].startswith("/workspace/projects/")
