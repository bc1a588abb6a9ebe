import subprocess
from pathlib import Path

import pytest

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.config.load import HostConfig
from dflashctl.config.settings import Settings
from dflashctl.project import listing
from dflashctl.project.selection import select

DEFAULT = [".env.example", ".gitignore", "keep.log", "pkg/.gitignore", "pkg/model.py", "train.py"]


def config(root, **settings):
    return HostConfig("lab", root, Settings(**settings))


def selected(root, **settings):
    return list(select(config(root, **settings)).files)


def test_the_default_is_what_git_does_not_ignore(root):
    assert selected(root) == DEFAULT
    assert selected(root, exclude=["pkg/", ".*"]) == ["keep.log", "train.py"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["pkg"], ["pkg/.gitignore", "pkg/model.py"]),
        (["*.py"], ["train.py"]),
        (["**/*.py"], ["pkg/model.py", "train.py"]),
        (["./pkg/local.py", ".env"], [".env", "pkg/local.py"]),
        (["data/"], ["data/rows.jsonl"]),
        (["data/*.jsonl"], ["data/rows.jsonl"]),
        (["."], DEFAULT),
    ],
)
def test_files_folders_and_globs(root, files, expected):
    assert selected(root, files=files) == expected


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("trian.py", "there is no"),
        ("*.rs", "nothing matches"),
        ("../other", "outside the project root"),
        ("env", "virtual environment"),
        ("env/lib/site.py", "virtual environment"),
        (".git/config", "part of .git"),
    ],
)
def test_a_wrong_entry(root, entry, said):
    with pytest.raises(UsageError, match=said):
        selected(root, files=[entry])


def test_what_is_left_out_is_said(root):
    with (root / "weights.bin").open("wb") as file:
        file.truncate(50_000_001)
    (root / "mounted").symlink_to(root / "data")
    (root / "dangling").symlink_to("nothing")
    notes = select(config(root)).left_out
    assert [note.partition(";")[0] for note in notes] == [
        "left out .env: it may hold secrets",
        "left out dangling: a broken link",
        "left out mounted: a link to a folder",
        "left out weights.bin: over 50.0 MB",
    ]
    [note] = select(config(root, files=["pkg/"])).left_out
    assert note.startswith("left out pkg/local.py: git ignores it")
    assert selected(root, files=["weights.bin", "mounted"]) == ["mounted/rows.jsonl", "weights.bin"]


def test_a_repository_inside_the_project(root):
    subprocess.run(["git", "init", "-q", root / "pkg"], check=True)
    assert selected(root) == DEFAULT


def test_a_project_that_an_outer_repository_ignores(root):
    subprocess.run(["git", "init", "-q", root.parent], check=True)
    (root.parent / ".gitignore").write_text("*\n")
    assert selected(root) == DEFAULT


def test_named_paths_start_at_the_current_folder(root, monkeypatch):
    monkeypatch.chdir(root / "pkg")
    chosen = select(config(root), [Path("model.py"), Path("../train.py")])
    assert list(chosen.files) == ["pkg/model.py", "train.py"]


def test_too_many_files(root, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 3)
    with pytest.raises(CheckFailed, match="at most 3 files"):
        selected(root)


def test_a_pattern_that_cannot_be_read(root):
    with pytest.raises(UsageError, match="cannot read"):
        selected(root, exclude=["[z-a]"])
    with (root / ".gitignore").open("a") as file:
        file.write("[z-a]\n")
    assert selected(root) == DEFAULT
