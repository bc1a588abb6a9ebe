"""`push`."""

import os
import signal

import yaml

from tests.rig.kinds import in_container, on_both_transports, on_every_host
from tests.rig.waiting import wait_for

NAME = '-it\'s "$(touch pwned)" é☃\n[red]line\udcff.txt'
FILL_THE_DISK = """
import dflashctl
from dflashctl.agent.common.errors import HostError

client, other, commands = dflashctl.connect(), dflashctl.connect(), ["fallocate -l 26M set/fill"]
try:
    client.push(["set/big"], to="set", on_progress=lambda *_: commands and other.exec(
        commands.pop().split()
    ))
except HostError as error:
    print(error.message)
other.exec(["rm", "set/fill"])
print(client.push(["set/big"], to="set")["bytes_sent"] < 12_000_000)
"""


def push(lab, *arguments, code=0):
    return lab.run("push", "--json", *arguments, code=code).json


def under(folder):
    """Every entry, hidden ones too. A folder's content is None."""
    return {
        str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes()
        for path in folder.rglob("*")
    }


@on_every_host
def test_it_sends_and_then_skips(lab):
    files = {"big": os.urandom(3_000_000), f"a/{NAME}": b"a" * 99_999, "n" * 255: b"", "run": b"1"}
    for name, content in files.items():
        lab.write(f"set/{name}", content, 0o755 if name == "run" else 0o600)
    (lab.project / "set/empty").mkdir()

    assert sorted(push(lab, "set/")["sent"]) == sorted(f"set/{name}" for name in files)
    assert os.listdir(lab.file("data")) == ["set"]
    assert under(lab.file("data/set")) == under(lab.project / "set")
    assert lab.file("data/set/run").stat().st_mode & 0o100
    assert lab.file("data/set/big").stat().st_mode & 0o777 == 0o600

    lab.write("set/new", "12345")
    again = push(lab, "set")
    assert (again["sent"], again["bytes_sent"], len(again["skipped"])) == (["set/new"], 5, 4)


def test_the_printed_link_gives_every_tag_the_one_copy(lab):
    lab.write("corpus/my: rows.txt", "step=7")
    lab.configure(files="job.py", command="cat corpus/*")
    advice = lab.run("push", "corpus/my: rows.txt").out.splitlines()[-1]
    lab.configure(**yaml.safe_load(advice))
    for tag in "ab":
        lab.launch(tag=tag, flags=["--wait"])
        assert "step=7" in lab.log(tag)
        assert lab.file(f"runs/{tag}/corpus/my: rows.txt").samefile(lab.file("data/my: rows.txt"))
    again = push(lab, "corpus/my: rows.txt")
    assert (again["linked"], again["links_to_add"]) == (["corpus/my: rows.txt"], {})

    # What lies in a tag's own folder needs no link there.
    lab.configure(links={})
    lab.configure(links=push(lab, "corpus", "--to", "runs/c")["links_to_add"])
    lab.launch(tag="c", flags=["--wait"])
    assert "step=7" in lab.log("c")


@on_both_transports
def test_it_resumes_after_a_cut_connection_a_killed_client_and_a_killed_agent(lab):
    content = os.urandom(1_000_000) * 60
    lab.write("big", content)

    def arrived():
        return sum(path.stat().st_size for path in lab.file("data").glob(".dflashctl-*/*"))

    def start_and_pause():
        """The client stops as soon as it has sent some, so it cannot finish before the fault."""
        goal = arrived() + 5_000_000
        program = (
            "import dflashctl, signal\n"
            "client = dflashctl.connect()\n"
            "print(int(client.exec(['sh', '-c', 'echo $PPID'])['stdout']), flush=True)\n"
            f"def stop(host, done, total): done > {goal + 4_000_000} and signal.pause()\n"
            "client.push(['big'], on_progress=stop)"
        )
        cli, lab.cli = lab.cli, [lab.cli[0], "-c", program]
        client, lab.cli = lab.start(), cli
        wait_for(lambda: arrived() > goal)
        return client

    def kill_agent():
        lab.sh(f"kill -9 {client.out}")

    for fault in (lab.pve.cut_connections, kill_agent, lambda: None):
        client = start_and_pause()
        fault()
        client.signal(signal.SIGKILL)
        client.finish(code=None)
        lab.sh("flock /workspace/data true")
        assert not lab.file("data/big").exists()

    missing = len(content) - arrived()
    assert push(lab, "big")["bytes_sent"] == missing
    assert under(lab.file("data")) == {"big": content}


@in_container
def test_a_disk_that_is_too_small_or_fills_up(lab):
    lab.sh("mkdir -p /workspace/set; mount -t tmpfs -o size=30m,nr_inodes=9 tmpfs /workspace/set")
    lab.write("set/big", bytes(40_000_000))
    for number in range(10):
        lab.write(f"many/{number}", "")
    assert "free, and needs" in push(lab, "set/big", "--to", "set", code=3)["error"]
    assert "free inodes" in push(lab, "many", "--to", "/workspace/set", code=3)["error"]
    assert "another disk mounted" in push(lab, "set", "--to", ".", code=1)["error"]
    assert lab.sh("ls -A /workspace/set") == ""

    # Another writer fills the disk once the push has begun. The client can then try again.
    lab.write("set/big", bytes(12_000_000))
    lab.cli = [lab.cli[0], "-c", FILL_THE_DISK]
    assert lab.run().out == "the disk is full at /workspace/set\nTrue\n"
    assert lab.sh("cd /workspace/set; ls -A; wc -c <big") == "big\n12000000\n"


def test_what_cannot_be_read_is_named_and_the_rest_arrives(lab):
    lab.write("set/good", "1")
    (lab.project / "set/broken").symlink_to("nowhere")
    done = lab.run("push", "set", "--json", code=1)
    assert (done.json["sent"], done.json["missed"][0]["path"]) == (["set/good"], "set/broken")
    assert "set/broken: No such file or directory on this machine" in done.err


def test_a_terminal_shows_a_bar(lab):
    lab.write("big", os.urandom(2_000_000))
    terminal = lab.terminal("push", "big")
    assert terminal.finish() == 0
    assert "2.0/2.0 MB" in terminal.text


def test_a_group_gets_a_copy_on_each_member_even_in_a_shared_folder(lab):
    lab.write("rows", "1")
    hosts = {name: {"workspace": str(lab.home / name)} for name in "ab"}
    lab.write("hosts.yaml", yaml.safe_dump({"hosts": hosts, "groups": {"all": ["a", "b"]}}))
    assert push(lab, "rows", "-H", "all")["sent"] == ["a/rows", "b/rows"]
    assert [under(lab.home / name / "data") for name in "ab"] == [{"rows": b"1"}] * 2
    out = lab.run("push", "rows", "-H", "all", "--to", str(lab.home / "shared")).out
    assert (out.count("pushed 1 file"), out.count("1 already there")) == (1, 1)
