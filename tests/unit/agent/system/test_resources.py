"""The memory cgroup and the mounts, read from files that are written out."""

import pytest

from dflashctl.agent.system.resources import Memory, linked_folders, memory_cgroup, read_memory


def test_the_files_of_both_versions_of_cgroups(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "memory.events").write_text("low 0\nhigh 40\nmax 0\noom 3\noom_kill 3\n")
    (tmp_path / "a/memory.events").write_text("high 2\noom_kill 1\noom_group_kill 0\n")
    assert read_memory(memory_cgroup("0::/a/b\n", tmp_path)) == Memory(oom_kills=1)

    (tmp_path / "memory/job").mkdir(parents=True)
    (tmp_path / "memory/job/memory.oom_control").write_text("oom_kill_disable 0\noom_kill 7\n")
    assert read_memory(memory_cgroup("4:memory:/job\n0::/\n", tmp_path)) == Memory(oom_kills=7)


@pytest.mark.parametrize(
    ("some", "full", "starved"), [(0, 0, False), (4, 2, False), (7, 7, True), (35, 0.5, True)]
)
def test_a_container_that_its_host_throttles_shows_only_pressure(tmp_path, some, full, starved):
    rest = "avg60=0.00 avg300=0.00 total=9"
    files = {
        "memory.max": "max\n",
        "memory.high": "max\n",
        "memory.events": "low 0\nhigh 0\nmax 0\noom 0\noom_kill 0\n",
        "memory.pressure": f"some avg10={some:.2f} {rest}\nfull avg10={full:.2f} {rest}\n",
    }
    (tmp_path / ".lxc").mkdir()
    for name, text in files.items():
        (tmp_path / ".lxc" / name).write_text(text)
    assert read_memory(memory_cgroup("0::/.lxc\n", tmp_path)) == Memory(0, starved)


def test_links_to_a_network_to_a_file_and_to_nothing_are_left_out(tmp_path):
    for name in ("tag/own", "local", "far away/data"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "mounts").write_text(f"nas.example.com:/a {tmp_path}/far\\040away nfs4 rw 0 0\n")
    for number, name in enumerate(("local", "far away/data", "mounts", "missing")):
        (tmp_path / f"tag/{number}").symlink_to(tmp_path / name)
    assert linked_folders(tmp_path / "tag", tmp_path / "mounts") == [tmp_path / "local"]
