"""Tags, globs and the tags of sweeps."""

import pytest

from dflashctl.agent.common.errors import NotFound
from dflashctl.agent.store.tags import find_tags, require_tags
from dflashctl.agent.store.workspace import Workspace
from tests.unit.agent.store.made_up import add_run


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    for tag in ("lr-9", "lr-10", "lr-9"):
        add_run(workspace, tag, trial={"sweep": "lr", "params": {}})
    for tag in ("lr-notes", "base", "wd-1"):
        add_run(workspace, tag)
    return workspace


@pytest.mark.parametrize(
    ("patterns", "tags"),
    [
        (["base"], ["base"]),
        (["lr-*"], ["lr-9", "lr-10", "lr-notes"]),
        (["lr"], ["lr-9", "lr-10"]),
        (["wd-?", "lr-[0-9]", "*1"], ["wd-1", "lr-9"]),
    ],
)
def test_what_matches(workspace, patterns, tags):
    assert require_tags(workspace, patterns) == find_tags(workspace, [*patterns, "BASE"]) == tags


def test_a_tag_outranks_a_sweep_of_its_name(workspace):
    add_run(workspace, "lr")
    assert require_tags(workspace, ["lr"]) == ["lr"]


def test_tags_with_no_record_can_be_added(workspace):
    assert require_tags(workspace, ["wd-*"], also=["wd-0"]) == ["wd-0", "wd-1"]


@pytest.mark.parametrize(
    ("pattern", "message", "hint"),
    [
        ("x*", "no tag here matches x*", "base, lr-10"),
        ("bas", "the tag bas has no run here", "base, lr-10"),
        ("wd", "the tag wd has no run here", "'wd-*'"),
    ],
)
def test_each_pattern_must_match(workspace, pattern, message, hint):
    with pytest.raises(NotFound) as raised:
        require_tags(workspace, ["base", pattern])
    assert raised.value.message == message
    assert hint in raised.value.hint
