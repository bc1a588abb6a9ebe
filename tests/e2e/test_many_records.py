"""No command opens more records because there are more old runs."""

import json
import os
import shutil

import pytest

from tests.rig.old_runs import add_old_runs

OLD = 300


def files_read(folder, work):
    """Count the files that `work` reads, by their access times."""
    files = list(folder.rglob("*.json"))
    for path in files:
        os.utime(path, (0, path.stat().st_mtime))
    work()
    return sum(path.stat().st_atime > 0 for path in files if path.exists())


@pytest.mark.parametrize("tags", [1, OLD])
def test_each_command_reads_a_few_records(lab, need, tags):
    private = lab.file(".dflashctl")
    need(os.statvfs(lab.folder).f_flag & os.ST_NOATIME and "it needs access times in /tmp")
    lab.configure(keep_releases=1, keep_runs=10 * OLD)
    lab.launch("exit:0", tag="first")
    ids = add_old_runs(private, OLD, lambda n: f"old{n % tags}", lambda n: f"{n:012x}")
    model = json.loads((private / "records" / ids[0] / "run.json").read_text())
    (private / "queue").mkdir()
    for number in range(OLD):
        entry = {**model, "id": f"0-{number}", "queued": 0, "waiter": model["supervisor"]}
        entry |= {"waits_for": "", "ending": {"state": "stopped", "message": "", "hint": ""}}
        (private / f"queue/0-{number}.json").write_text(json.dumps(entry | {"tag": "dropped"}))
    lab.write("changed", "")
    assert files_read(private, lambda: lab.run("deploy")) > 2 * OLD  # they are indexed once

    lab.write("changed", "again")
    # A launch looks through its tag's last 20 launches for their arguments.
    for command, code in {
        "launch --deploy --tag new -- exit:0": 0,
        "launch --from 2 -- exit:0": 0,
        "launch --tag old0": 0,
        "status --tag first": 0,
        "status --tag unknown": 2,
        "watch --once": 0,
        "top --once": 0,
        "runs --limit 2": 0,
        "releases --limit 2": 0,
        "diff first old0": 0,
        "rollback first": 0,
        "stop --session train": 0,
        "stop": 0,
    }.items():
        assert files_read(private, lambda: lab.run(*command.split(), code=code)) < 35, command  # noqa: B023


def test_the_index_follows_what_others_add_remove_and_damage(lab):
    private = lab.file(".dflashctl")
    lab.launch("exit:0")
    older, newer = add_old_runs(private, 2, lambda _: "other")
    assert lab.status("--tag", "other")["run"] == newer

    # One goes and one comes, so the count stays the same.
    [third] = add_old_runs(private, 1, lambda _: "third")
    shutil.rmtree(private / "records" / newer)
    assert lab.status("--tag", "other")["run"] == older

    index = private / "index"
    index.write_bytes(index.read_bytes().replace(b"third", b"thirt"))
    assert lab.status("--tag", "third")["run"] == third
    assert b"third" in index.read_bytes()
