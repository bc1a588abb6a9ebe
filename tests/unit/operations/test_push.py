"""What `push` does with changes, clashes and links, against a real agent on this machine.

The progress callback runs between two reads of a file, so a test can act at an exact moment.
"""

import os
import threading
from pathlib import Path

import pytest

from dflashctl import connect
from dflashctl.agent.common.errors import CheckFailed, HostError, UsageError
from dflashctl.operations import push
from dflashctl.project import push_files
from tests.rig.waiting import wait_for

BIG = os.urandom(3_000_000)
DATA = Path("../workspace/data")


@pytest.fixture
def client(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write("hosts.yaml", f"hosts: {{here: {{workspace: {tmp_path}/workspace}}}}".encode())
    with connect() as client:
        yield client


def write(path, content=b"1"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def overwrite_keeping_its_date(path, content):
    before = os.stat(path)

    def has_changed():
        write(path, content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return os.stat(path).st_ctime_ns != before.st_ctime_ns

    wait_for(has_changed)


def once(action, after=0):
    pending = [action]
    return lambda host, done, total: done > after and pending and pending.pop()()


def interrupt():
    raise KeyboardInterrupt


def test_a_different_file_stops_the_whole_push_unless_it_is_forced(client):
    for name, here, there in (("same", b"1", b"1"), ("text", b"1", b"2"), ("size", b"1", b"11")):
        write(f"set/{name}", here)
        write(DATA / "set" / name, there)
    write("set/new")
    write(DATA / "set/theirs")
    with pytest.raises(CheckFailed, match=r"other content: set/size, set/text$"):
        client.push(["set"])
    assert not (DATA / "set/new").exists()

    with (DATA / "set/text").open("rb") as reader:
        result = client.push(["set"], force=True)
        assert reader.read() == b"2"
    assert (result["replaced"], result["skipped"]) == (["set/size", "set/text"], ["set/same"])
    assert [path.read_bytes() for path in (DATA / "set").iterdir()] == [b"1"] * 5


def test_a_rerun_reads_nothing_yet_sees_an_edit_that_keeps_size_and_date(client, monkeypatch):
    read, hash_start = [], push_files.Sources.hash_start
    monkeypatch.setattr(
        push_files.Sources, "hash_start", lambda *given: read.append(given[1]) or hash_start(*given)
    )
    for name in "abc":
        write(f"set/{name}")
    monkeypatch.setattr(push_files, "_SETTLED_SECONDS", 3600)
    client.push(["set"])
    monkeypatch.setattr(push_files, "_SETTLED_SECONDS", -1)
    client.push(["set"])
    assert len(read) == 3  # they were too new for their dates to be trusted
    assert len(client.push(["set"])["skipped"]) == len(read) == 3

    overwrite_keeping_its_date("set/a", b"2")
    overwrite_keeping_its_date(DATA / "set/b", b"3")
    assert client.push(["set"], force=True)["replaced"] == ["set/a", "set/b"]


def test_a_file_that_changes_as_it_is_read_never_arrives_torn(client):
    write("big", BIG)
    client.push(["big"], on_progress=once(lambda: overwrite_keeping_its_date("big", BIG[::-1])))
    assert (DATA / "big").read_bytes() == BIG[::-1]

    def grow(*_):
        with open("growing", "ab") as file:
            file.write(b"x")

    write("growing", BIG)
    write("still")
    with pytest.raises(push.PushIncomplete, match="growing: it kept changing") as caught:
        client.push(["growing", "still"], on_progress=grow)
    assert caught.value.pushed["sent"] == ["still"]
    assert sorted(os.listdir(DATA)) == ["big", "still"]


def test_a_file_that_vanishes_here_or_appears_there_is_named(client):
    for name in ("big", "gone", "raced", "equal"):
        write(name, BIG if name == "big" else b"1")

    def meddle():
        os.unlink("gone")
        write(DATA / "raced", b"theirs")
        write(DATA / "equal")

    with pytest.raises(push.PushIncomplete) as caught:
        client.push(["big", "gone", "raced", "equal"], on_progress=once(meddle))
    assert sorted(one["path"] for one in caught.value.pushed["missed"]) == ["gone", "raced"]
    assert (DATA / "raced").read_bytes() == b"theirs"


def test_bytes_that_are_damaged_on_the_way_are_sent_again(client, monkeypatch):
    damage = [b"?"]

    def frames(*given):
        for frame, size in push_files.frames(*given):
            yield frame[:-1] + damage.pop() if damage else frame, size

    monkeypatch.setattr(push, "frames", frames)
    write("rows", b"abc")
    assert client.push(["rows"])["bytes_sent"] == 6
    assert (DATA / "rows").read_bytes() == b"abc"


def test_a_partial_file_is_resumed_only_if_it_is_the_start_of_this_one(client):
    write("big", BIG)
    for content, is_resumed in ((BIG, True), (BIG[::-1], False)):
        with pytest.raises(KeyboardInterrupt):
            client.push(["big"], on_progress=once(interrupt, after=2_000_000))
        assert not (DATA / "big").exists()
        write("big", content)
        assert (client.push(["big"])["bytes_sent"] < 1_000_000) == is_resumed
        assert [path.read_bytes() for path in DATA.iterdir()] == [content]
        (DATA / "big").unlink()


def test_a_second_push_waits_and_then_finds_the_files(client):
    write("big", BIG)
    waiting, results = threading.Event(), []

    def second():
        with connect(on_notice=lambda text: "another push" in text and waiting.set()) as other:
            results.append(other.push(["big"]))

    thread = threading.Thread(target=second, daemon=True)
    client.push(["big"], on_progress=once(lambda: thread.start() or wait_for(waiting.is_set)))
    wait_for(lambda: results)
    assert results[0]["skipped"] == ["big"]


def test_links_are_followed_to_files_and_to_folders_only_by_name(client):
    write("real/rows")
    write("set/.dflashctl-0123")
    Path("set/file").symlink_to("../real/rows")
    Path("set/folder").symlink_to("../real")
    os.mkfifo("set/pipe")
    assert push_files.list_sources(["set"]).left_out == ["set/folder", "set/pipe"]
    assert client.push(["set", "set/folder", "./set"])["sent"] == ["set/file", "folder/rows"]
    assert not (DATA / "set/file").is_symlink()


def test_even_force_writes_through_no_link_and_replaces_no_folder(client):
    for name in ("set/linked/x", "set/link", "set/file", "set/folder/x", "../outside/x"):
        write(name, name.encode())
    for name in ("file/x", "folder"):
        write(DATA / "set" / name)
    (DATA / "set/linked").symlink_to(Path("../outside").resolve())
    (DATA / "set/link").symlink_to(Path("../outside/x").resolve())
    for names, reason in (
        (["linked", "folder"], "(?s)folder/: the host has a file.*linked/: the host has a link"),
        (["link", "file"], "(?s)file: the host has a folder.*link: the host has a link"),
    ):
        with pytest.raises(CheckFailed, match=reason):
            client.push([f"set/{name}" for name in sorted(names)], to="data/set", force=True)
    assert Path("../outside/x").read_bytes() == b"../outside/x"
    assert client.push(["set/link"], to="data/set/linked")["to"] == str(
        Path("../outside").resolve()
    )


def test_it_keeps_out_of_the_workspaces_own_files(client):
    for name in ("rows", "logs/x", "train_tl.log", "runs/new/x", "../workspace/runs/tl/x"):
        write(name)
    client.push(["rows"], to="runs/tl/out")
    (DATA.parent / "alias").symlink_to(".dflashctl/objects")
    for to in (".dflashctl", "alias", "saved/x", "data/../logs", "runs", "train_tl.log"):
        with pytest.raises(UsageError, match="reserved"):
            client.push(["rows"], to=to, force=True)
    for name in ("logs", "train_tl.log", "runs"):
        with pytest.raises(UsageError, match="reserved"):
            client.push([name], to=".", force=True)
    assert sorted(os.listdir(DATA.parent)) == [".dflashctl", "alias", "runs"]
    with pytest.raises(HostError, match="not a folder"):
        client.push(["rows"], to="runs/tl/x")


def test_bad_paths_are_refused_before_connecting(client, monkeypatch):
    for name in ("a/rows", "b/rows", "b/more"):
        write(name)
    for paths, reason in (
        ([], "nothing to push"),
        (["nope"], "not a file or a folder"),
        (["/"], "cannot be pushed"),
        (["a/rows", "b/rows"], "both land as rows"),
    ):
        with pytest.raises(UsageError, match=reason):
            client.push(paths)
    monkeypatch.setattr(push_files, "MAX_PATHS", 2)
    with pytest.raises(CheckFailed, match="at most 2 files"):
        client.push(["b"])
    assert not DATA.parent.exists()


def test_the_advice_for_links_fits_beside_those_that_exist():
    def advice(links, *paths):
        tops = {Path(path).name: path for path in paths}
        return push._links({"to": "/w/data", "links": links}, tops, Path("/project"))

    assert advice({"in": "/w"}, "/x/a") == (["in/data/a"], {})
    assert advice({}, "/x/a", "/project/d/b") == ([], {"a": "/w/data/a", "d/b": "/w/data/b"})
    assert advice({"d": "/mnt"}, "/project/d/b") == ([], {"pushed/d/b": "/w/data/b"})
    assert advice({}, *"abcdef") == ([], {"data": "/w/data"})
