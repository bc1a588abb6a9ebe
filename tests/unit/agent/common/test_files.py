import os

import pytest

from dflashctl.agent.common.files import write_record


@pytest.fixture
def synced(monkeypatch):
    """The paths that were flushed to the disk, in order."""
    paths, fsync = [], os.fsync

    def note(descriptor):
        paths.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    return paths


def test_a_record_is_flushed_before_its_rename_and_each_new_name_after_it(tmp_path, synced):
    folder = tmp_path.resolve() / "records/1-ab"
    write_record(folder / "run.json", {})
    assert synced[0].startswith(f"{folder}/.dflashctl-")
    assert synced[1:] == [str(folder), str(folder.parent), str(folder.parent.parent)]


def test_a_frequent_save_flushes_only_its_file(tmp_path, synced):
    write_record(tmp_path / "health.json", {}, durable=False)
    [draft] = synced
    assert ".dflashctl-" in draft
