"""Hashing and checking the selected files, with a cache."""

import os

import pytest

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.project import scan
from dflashctl.project.bundle import frames
from tests.unit.project.test_selection import config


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
