"""The memory cgroup, read from files that are written out."""

from dflashctl.agent.system.resources import Memory, memory_cgroup, read_memory


def test_the_files_of_both_versions_of_cgroups(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "memory.events").write_text("low 0\nhigh 40\nmax 0\noom 3\noom_kill 3\n")
    (tmp_path / "a/memory.events").write_text("high 2\noom_kill 1\noom_group_kill 0\n")
    (tmp_path / "a/b/memory.pressure").write_text("some avg10=9.00\nfull avg10=2.50 avg60=0\n")
    memory = read_memory(memory_cgroup("0::/a/b\n", tmp_path))
    assert memory == Memory(oom_kills=1, throttled=42, waiting_percent=2.5)
    assert (memory.starved_since(Memory()), memory.starved_since(memory)) == (True, False)

    (tmp_path / "memory/job").mkdir(parents=True)
    (tmp_path / "memory/job/memory.oom_control").write_text("oom_kill_disable 0\noom_kill 7\n")
    assert read_memory(memory_cgroup("4:memory:/job\n0::/\n", tmp_path)) == Memory(oom_kills=7)
