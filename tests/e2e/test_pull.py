"""`pull`."""

import os
import subprocess

from tests.rig.kinds import in_container, on_both_transports, on_every_host
from tests.rig.waiting import wait_for

NAME = '-it\'s "$(touch pwned)" é☃\nline.txt'


def finished(lab, files):
    lab.launch("exit:0")
    for name, content in files.items():
        lab.put(f"runs/tl/{name}", content)
    return lab.project / "outputs/tl"


def pull(lab, *arguments):
    return lab.run("pull", "--json", *arguments).json


def under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@on_every_host
def test_it_fetches_and_then_skips(lab):
    files = {"out/model.bin": os.urandom(3_000_000), f"out/{NAME}": b"a" * 99_999, "out/none": b""}
    here = finished(lab, files)
    lab.file("runs/tl/out/none").chmod(0o755)

    assert sorted(pull(lab, "out")["fetched"]) == sorted(files)
    assert under(here) == files
    assert (here / "out/none").stat().st_mode & 0o100

    lab.put("runs/tl/out/none", "grown")
    again = pull(lab, "out/")
    assert (again["fetched"], again["bytes_received"]) == (["out/none"], 5)
    assert len(again["skipped"]) == 2


def test_git_and_deploy_ignore_what_was_pulled_but_not_the_projects_own_outputs(lab):
    lab.write("outputs/mine.txt", "")
    finished(lab, {"model.txt": b"x"})
    assert pull(lab)["fetched"] == ["model.txt"]  # with no path, what the job wrote
    assert lab.run("deploy", "--json").json["changed"] == []
    subprocess.run(["git", "init", "-q"], cwd=lab.project, check=True)
    listed = subprocess.check_output(["git", "status", "-suall"], cwd=lab.project, text=True)
    assert listed.split()[1::2] == ["hosts.yaml", "job.py", "outputs/mine.txt"]
    assert lab.run("deploy", "--json").json["changed"] == []


def test_globs_the_log_another_folder_and_links(lab):
    finished(lab, {"a/1.json": b"1", "a/b/2.json": b"2", "a/3.txt": b"3"})
    lab.put(f"{lab.home}/data/rows", "r")
    lab.file("runs/tl/a/data").symlink_to(f"{lab.home}/data")
    os.mkfifo(lab.file("runs/tl/a/fifo"))
    assert pull(lab, "**/*.json", "--log", "--to", "x")["fetched"] == [
        "a/1.json",
        "a/b/2.json",
        "train_tl.log",
    ]
    assert (lab.project / "x/train_tl.log").read_text() == lab.log()
    assert "left out a/data, a/fifo" in lab.run("pull", "a").err
    assert pull(lab, "a/data")["fetched"] == ["a/data/rows"]
    assert "has no nope" in lab.run("pull", "a", "nope", code=2).err


@on_both_transports
def test_a_cut_pull_resumes(lab):
    here = finished(lab, {})
    with lab.file("runs/tl/big").open("wb") as file:
        file.write(os.urandom(1_000_000) * 300)
    first = lab.start("pull", "big")
    wait_for(lambda: any(p.stat().st_size > 2_000_000 for p in here.glob(".dflashctl-*")))
    lab.pve.cut_connections()
    assert "it resumes" in first.finish(code=3).err
    [partial] = here.iterdir()
    arrived = partial.stat().st_size

    assert pull(lab, "big")["bytes_received"] == 300_000_000 - arrived
    assert under(here) == {"big": lab.file("runs/tl/big").read_bytes()}

    (here / "big").unlink()
    partial.write_bytes(b"not how it starts")
    assert pull(lab, "big")["bytes_received"] == 300_000_000


def test_a_copy_that_is_here_is_known_by_its_hash_and_an_edit_is_kept(lab):
    here = finished(lab, {"same": b"equal", "notes": b"theirs"})
    for name, text in {"same": "equal", "notes": "MY OWN"}.items():
        lab.write(f"outputs/tl/{name}", text)
    result = pull(lab)
    assert (result["skipped"], result["kept"]) == (["same"], [str(here / "notes.local")])
    lab.put("runs/tl/notes", "newer")
    assert pull(lab)["kept"] == []
    assert under(here) == {
        "same": b"equal",
        "notes": b"newer",
        "notes.local": b"MY OWN",
    }


def test_it_writes_nothing_outside_its_target(lab):
    here = finished(lab, {"out/file": b"theirs", "top": b"theirs"})
    outside = lab.put(f"{lab.home}/outside/file", "mine").parent
    here.mkdir(parents=True)
    (here / "out").symlink_to(outside)
    (here / "top").symlink_to(outside / "file")

    assert "a link leads" in lab.run("pull", "out", code=1).err
    lab.run("pull", "top")
    for path in ("../../train_tl.log", "/etc/passwd", "out/../.."):
        assert "not inside the tag's folder" in lab.run("pull", path, code=2).err

    assert under(outside) == {"file": b"mine"}
    assert (here / "top").read_text() == "theirs"


def test_a_file_that_is_rewritten_as_it_is_sent_never_arrives_torn(lab):
    here = finished(lab, {"model": bytes(60_000_000)})
    lab.write(
        "rewrite.py",
        "import itertools\nfile = open('model', 'r+b', 0)\nprint('step=1')\n"
        "for n in itertools.count():\n    file.seek(0)\n    file.write(b'%20d' % n)\n",
    )
    lab.configure(command="python3 rewrite.py")
    lab.launch(flags=["--wait"])
    assert "kept changing" in lab.run("pull", "model", code=1).err
    assert under(here) == {}


def test_a_terminal_gets_a_bar(lab):
    finished(lab, {"model": os.urandom(2_000_000)})
    terminal = lab.terminal("pull")
    assert terminal.finish() == 0
    assert "/2.0 MB" in terminal.text


def test_no_wildcard_leads_through_a_link(lab):
    finished(lab, {"out/rows.jsonl": b"mine"})
    lab.file("runs/tl/data").symlink_to(lab.put(f"{lab.home}/data/rows.jsonl", "many").parent)
    lab.file("runs/tl/loop").symlink_to(".")
    for pattern in ("**/*.jsonl", "*/rows.*"):
        assert pull(lab, pattern, "--to", pattern[-1])["fetched"] == ["out/rows.jsonl"]
    assert pull(lab, "data/*.jsonl")["fetched"] == ["data/rows.jsonl"]


def test_a_deployed_file_that_the_job_rewrote_is_an_output_and_is_not_deployed_back(lab):
    lab.write("results.json", "{}")
    lab.launch("write:results.json", "exit:0")
    assert pull(lab)["fetched"] == ["results.json"]
    (lab.project / "results.json").unlink()
    lab.configure(files=["**/*.json"])
    assert "nothing matches" in lab.run("deploy", code=2).err


def test_a_file_here_where_the_host_has_a_folder(lab):
    finished(lab, {"out/model": b"m", "rest": b"r"})
    lab.write("outputs/tl/out", "mine")
    assert "move that file away" in lab.run("pull", code=1).err
    assert under(lab.project / "outputs/tl") == {"out": b"mine", "rest": b"r"}


def test_only_an_unedited_download_that_its_tag_rewrote_or_that_grew_is_replaced(lab):
    long = "é" * 127 + "x"
    here = finished(lab, {"model": b"one", "log": b"1\n", "cut": b"1\n2\n", long: b"theirs"})
    pull(lab)
    (here / "cut").write_text("1\n")
    (here / long).write_text("mine")
    lab.put("runs/tl/model", "two")
    lab.put("runs/tl/log", "1\n2\n")
    assert pull(lab)["kept"] == [str(here / "cut.local"), str(here / f"{long[:120]}.local")]

    lab.launch("exit:0")
    lab.put("runs/tl/model", "continued")
    assert pull(lab)["kept"] == []

    lab.launch("exit:0", flags=["--fresh"])
    lab.put("runs/tl/model", "fresh")
    lab.put("runs/tl/log", "1\n2\n3\n")
    assert "model here came from earlier or other outputs: kept as" in lab.run("pull").err
    lab.put("runs/tl/model", "fresh, later")
    assert pull(lab)["kept"] == []
    assert under(here) == {
        "model": b"fresh, later",
        "model.local": b"continued",
        "log": b"1\n2\n3\n",
        "cut": b"1\n2\n",
        "cut.local": b"1\n",
        long: b"theirs",
        f"{long[:120]}.local": b"mine",
    }

    lab.sh(f"rm -r {lab.workspace}/runs/tl")
    lab.launch("exit:0")
    lab.put("runs/tl/model", "from nothing")
    assert pull(lab)["kept"] == [str(here / "model.local-2")]


@in_container
def test_what_cannot_be_read_is_named_and_the_rest_is_pulled(lab):
    def close(name):
        """Give it to a user outside the id map, whom not even the container's root overrides."""
        os.chown(lab.file(f"runs/tl/{name}"), 70_000, 70_000)
        lab.file(f"runs/tl/{name}").chmod(0o700)

    lab.write("src/code.txt", "")
    names = ["a.json", "lost+found/x", "out/closed/y.json", "out/key", "out/z.json"]
    finished(lab, dict.fromkeys(names, b"x"))
    close("lost+found")
    first = lab.run("pull", "--json", "--to", "first")
    assert (first.json["fetched"], first.json["missed"]) == ([names[0], *names[2:]], [])
    assert "left out lost+found" in first.err

    for name in ("out/closed", "out/key", "src", "job.py"):
        close(name)
    result = lab.run("pull", "--json", code=1)
    assert result.json["fetched"] == ["a.json", "out/z.json"]
    missed = sorted(one["path"] for one in result.json["missed"])
    assert missed == ["job.py", "out/closed", "out/key", "src"]
    assert "out/key: Permission denied on the host" in result.err
    assert "out/closed: Permission denied" in lab.run("pull", "**/*.json", code=1).err
    assert "y.json: Permission denied" in lab.run("pull", "out/closed/y.json", code=1).err

    (lab.project / "src/code.txt").unlink()
    lab.file("runs/tl/job.py").unlink()
    lab.configure(exclude=["hosts.yaml", "first"])
    assert "--fresh could not move" in lab.launch("exit:0", flags=["--fresh", "--wait"]).err
    assert not lab.file("runs/tl/a.json").exists()


def test_very_deep_folders_are_pulled_and_a_path_past_the_limit_is_named(lab):
    deep = "d/" * 1100
    here = finished(lab, {"z.txt": b"z"})
    lab.sh(
        f"cd {lab.workspace}/runs/tl && mkdir -p {deep} && echo deep > {deep}leaf.txt && "
        f"for n in $(seq 20); do mkdir {'w' * 250} && cd {'w' * 250}; done && touch far.txt"
    )
    try:
        for arguments in ([], ["**/*.txt"]):
            result = lab.run("pull", "--json", *arguments, code=1).json
            assert result["fetched"] + result["skipped"] == [f"{deep}leaf.txt", "z.txt"]
            [missed] = result["missed"]
            assert missed["path"].startswith("www")
            assert "too long" in missed["reason"]
        assert (here / deep / "leaf.txt").read_text() == "deep\n"

        lab.configure(clear=[f"{lab.home}/cache"])
        lab.sh(f"mkdir -p ~/cache/{deep}")
        lab.launch("exit:0", flags=["--fresh", "--wait"])
        assert not lab.file("runs/tl/d").exists()
    finally:  # pytest could not remove them
        subprocess.run(["rm", "-rf", here, lab.workspace, lab.home / "cache"], check=True)
