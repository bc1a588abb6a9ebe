"""The refusals run in a container, where a guard that failed could harm nothing else."""

import sys

from tests.rig.kinds import in_container


@in_container
def test_the_inductor_cache_is_cleared_unless_it_is_kept(lab):
    kernel = lab.put("/tmp/torchinductor_root/ab/kernel.py", "")
    other = lab.put("/tmp/torchinductor_other/kernel.py", "")
    lab.launch("exit:0", flags=["--keep-cache"])
    assert kernel.exists()
    assert "cleared /tmp/torchinductor_root" in lab.launch("exit:0").err
    assert not kernel.parent.parent.exists()
    assert other.exists()


def test_the_jobs_own_cache_and_listed_ones_are_cleared(lab):
    inductor, triton = (
        lab.put(f"{lab.home}/{name}/kernel", "") for name in ("ind", ".triton/cache")
    )
    precious = lab.put(f"{lab.home}/weights/model.bin", "")
    (triton.parent / "link").symlink_to(precious.parent)
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": str(inductor.parent)})
    lab.launch("exit:0")
    assert (inductor.exists(), triton.exists()) == (False, True)
    lab.configure(clear=["~/.triton/cache"])
    lab.launch("exit:0")
    assert (triton.exists(), precious.exists()) == (False, True)


@in_container
def test_a_cache_that_another_live_run_uses_is_kept(lab):
    lab.launch(tag="a")
    kernel = lab.put("/tmp/torchinductor_root/kernel.py", "")
    for workspace in ("/workspace", "/root/another"):
        lab.configure(workspace=workspace)
        result = lab.launch("exit:0", tag="b", flags=["--session", "side", "--wait"])
        assert "kept /tmp/torchinductor_root: the live run a uses it" in result.err
    assert kernel.exists()


@in_container
def test_clear_refuses_what_cannot_be_a_cache(lab):
    lab.sh(
        "mkdir -p /srv/ws /mnt/data/rows /var/x/disk && ln -s /root /tmp/to-home && "
        "mount -t tmpfs tmpfs /var/x/disk && mkdir /srv/his && ln -s /srv/his /tmp/planted && "
        "chown -h 1000 /tmp/planted && touch /srv/file"
    )
    lab.write("pkg/a.py", "")
    lab.configure(workspace="/srv/ws", python=sys.executable, links={"data": "/mnt/data/rows"})
    before = lab.launch(flags=["--json"]).json["run"]
    refusals = {
        "/": "a folder of the system",
        "/tmp": "a folder of the system",
        "/etc/alternatives": "a folder of the system",
        "/home/alice": "a folder of the system",
        "~": "a home",
        "/tmp/to-home": "a home",
        "/tmp/planted": "another user's link",
        "/srv/file": "not a folder",
        "/srv/ws": "is the workspace",
        "/srv/ws/runs/tl/../..": "is the workspace",
        "/srv/ws/runs/other": "a part of the workspace",
        ".": "the tag's folder",
        "pkg": "files of the release",
        "/mnt/data": "the target of the link data",
        "/var/x": "another file system",
    }
    for folder, reason in refusals.items():
        lab.configure(clear=[folder])
        assert reason in lab.run("launch", code=2).err, folder
    lab.configure(clear=None, env={"TORCHINDUCTOR_CACHE_DIR": "/root"})
    assert "a home" in lab.run("launch", code=2).err
    assert (lab.status()["run"], lab.status()["state"]) == (before, "running")
