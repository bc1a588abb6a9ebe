import codecs
import os
import subprocess
from pathlib import Path

import pytest

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.config.load import HostConfig
from dflashctl.config.settings import Settings
from dflashctl.project import listing, scan
from dflashctl.project.bundle import frames
from dflashctl.project.checks.python import check_python
from dflashctl.project.selection import select

FILES = {
    ".gitignore": "*.log\r\n/data/\r\n!keep.log\r\n",
    ".env": "",
    ".env.example": "",
    "train.py": "",
    "run.log": "",
    "keep.log": "",
    "data/rows.jsonl": "",
    "pkg/.gitignore": "local.py\n",
    "pkg/model.py": "",
    "pkg/local.py": "",
    "pkg/__pycache__/model.pyc": "",
    "env/pyvenv.cfg": "",
    "env/lib/site.py": "",
    "ws/.dflashctl/workspace.json": "",
    "ws/train_tl.txt": "",
}
DEFAULT = [".env.example", ".gitignore", "keep.log", "pkg/.gitignore", "pkg/model.py", "train.py"]


@pytest.fixture(params=["git", "no git"])
def root(request, tmp_path, monkeypatch):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    if request.param == "git":
        subprocess.run(["git", "init", "-q", root], check=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return root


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
        "left out dangling: a link to nothing",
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
    monkeypatch.setattr(listing, "MOST_FILES", 3)
    with pytest.raises(CheckFailed, match="at most 3 files"):
        selected(root)


def test_the_cache_spares_reads_and_sees_an_edit_that_keeps_size_and_mtime(root, monkeypatch):
    checked = []
    monkeypatch.setattr(scan, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(scan, "check_python", lambda path, source: checked.append(source))
    file, only = root / "train.py", config(root, files=["train.py"])
    file.write_text("a = 1")
    first, info = scan.scan(only).files, file.stat()
    assert scan.scan(only).files == first
    while file.stat().st_ctime_ns == info.st_ctime_ns:
        file.write_text("a = 2")
        os.utime(file, ns=(info.st_atime_ns, info.st_mtime_ns))
    assert scan.scan(only).files != first
    assert checked == [b"a = 1", b"a = 2"]


def test_a_file_that_changes_after_its_check_is_not_sent(root):
    files = scan.scan(config(root)).files
    (root / "train.py").write_text("def broken(")
    with pytest.raises(CheckFailed, match="changed during"):
        list(frames(root, files, ["train.py"]))


def test_a_script_is_known_by_its_first_line(root):
    (root / "tool").write_text("#!/usr/bin/env python3\nprint 'old'\n")
    assert [fault["file"] for fault in scan.scan(config(root)).faults] == ["tool"]


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + b"x = 1\r\n\r\n",
        b"# coding: latin-1\nx = '\xe9'\n",
        b"x = '\\d'\n",
        b"",
    ],
)
def test_sources_that_python_runs_pass(source):
    assert check_python("a.py", source) is None


@pytest.mark.parametrize(
    ("source", "line", "said"),
    [
        (b"if x:\r\npass\r\n", 2, "indented block"),
        ("x = 1".encode("utf-16"), 1, "UTF-16"),
        (b"x = 1\n\0", 2, "NUL"),
        (b"x = 1\ny = '\xe9'\n", 2, "utf-8"),
        (b"x = 1\n<<<<<<< HEAD\n", 2, "invalid syntax"),
    ],
)
def test_faults_name_their_line(source, line, said):
    fault = check_python("a.py", source)
    assert fault["line"] == line
    assert said.lower() in fault["message"].lower()


def test_a_pattern_that_cannot_be_read(root):
    with pytest.raises(UsageError, match="cannot read"):
        selected(root, exclude=["[z-a]"])
    with (root / ".gitignore").open("a") as file:
        file.write("[z-a]\n")
    assert selected(root) == DEFAULT
