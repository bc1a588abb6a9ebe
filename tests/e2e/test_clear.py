"""The refusals run in a container, where a guard that failed could harm nothing else."""

import os
import subprocess
import sys

import pytest

from tests.rig.kinds import in_container

KEY = "c" + "ab" * 25 + "c"
KERNEL = f"ab/{KEY}.py"
COMPILE = """
import torch
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
torch.compile(layers)(torch.randn(4, 8)).sum().backward()
"""
# Each has a name, a place or a suffix in common with something that the compiler writes.
LOOK_ALIKES = [
    *("hub/models--org--name/blobs/" + "0f" * 32, "cache/" + "0f" * 32, "cache/rows.arrow"),
    *("hf/model.safetensors", "ab/kernel.py", f"ab/{KEY}.safetensors", f"{KEY}.py"),
    *("triton/model_repository/config.json", "triton/0/config.json", "locks/job.lock"),
    *("fxgraph/notes.txt", f"fxgraph/ab/{KEY}/notes.txt", "dynamo/table.pkl", "checkpoint.pt"),
]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@in_container
def test_the_inductor_cache_is_cleared_unless_it_is_kept(lab):
    kernel = lab.put(f"/tmp/torchinductor_root/{KERNEL}", "")
    other = lab.put(f"/tmp/torchinductor_other/{KERNEL}", "")
    lab.launch("exit:0", flags=["--keep-cache"])
    assert kernel.exists()
    assert "cleared /tmp/torchinductor_root" in lab.launch("exit:0").err
    assert not kernel.parent.parent.exists()
    assert other.exists()
    # With no cache, or only the folder that `import torch` leaves, nothing was cleared.
    assert "cleared" not in lab.launch("exit:0").err
    kernel.parent.mkdir(parents=True)
    assert "cleared" not in lab.launch("exit:0").err


def test_the_jobs_own_cache_and_listed_ones_are_cleared(lab):
    inductor = lab.put(f"{lab.home}/ind/{KERNEL}", "")
    triton = lab.put(f"{lab.home}/.triton/cache/kernel", "")
    precious = lab.put(f"{lab.home}/weights/model.bin", "")
    (triton.parent / "link").symlink_to(precious.parent)
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": str(inductor.parents[1])})
    lab.launch("exit:0")
    assert (inductor.exists(), triton.exists()) == (False, True)
    lab.configure(clear=["~/.triton/cache"])
    lab.launch("exit:0")
    assert (triton.exists(), precious.exists()) == (False, True)


def test_all_that_a_real_compile_wrote_is_cleared_and_nothing_else(lab):
    cache = lab.folder / "tmp/torchinductor_me"
    lab.configure(env={"LOGNAME": "me"})
    env = {**os.environ, "TMPDIR": str(cache.parent), "LOGNAME": "me"}
    env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    subprocess.run([sys.executable, "-c", COMPILE], env=env, check=True)
    compiled = files_in(cache)
    assert {name.partition("/")[0] for name in compiled} >= {"fxgraph", "aotautograd", "locks"}
    shared = lab.home / "shared"
    subprocess.run(["cp", "-a", cache, shared], check=True)

    assert f"cleared {cache}\n" in lab.launch("exit:0").err
    assert not cache.exists()

    for name in LOOK_ALIKES:
        lab.put(shared / name, "mine")
    (shared / "zz").mkdir()
    lab.put(lab.home / "elsewhere" / KERNEL, "")
    (shared / "77").symlink_to(lab.home / "elsewhere/ab")
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": str(shared)})

    said = lab.launch("exit:0").err

    assert files_in(shared) == sorted(LOOK_ALIKES)
    assert (shared / "zz").is_dir()
    assert (shared / f"77/{KEY}.py").exists()
    assert f"cleared {len(compiled)} compiled files from {shared}, and kept" in said


def test_the_files_of_a_gpu_compile_are_cleared(lab):
    """These paths are written out from the source of Triton 3 and Inductor."""
    cache, kernel = lab.home / "cache", "triton/0/" + "A2" * 26
    names = [f"{kernel}/add.{suffix}" for suffix in ("cubin", "ptx", "ttir", "json", "source")]
    names += [f"{kernel}/__grp__add.json", f"{kernel}/tmp.pid_7_0a-1b/add.llir", "ab/.7.140.tmp"]
    names += [f"triton/1/{'a_' * 21}Z/cuda_utils.so", f"ab/{'0f' * 32}.best_config"]
    for name in names:
        lab.put(cache / name, "")
    lab.put(cache / "cache" / ("0f" * 32), '{\n    "system": {}, "cache": {}}')
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": str(cache)})
    lab.launch("exit:0")
    assert list(cache.iterdir()) == []


def test_a_compile_cache_among_the_outputs_leaves_them_in_place(lab):
    lab.configure(env={"TORCHINDUCTOR_CACHE_DIR": "out"})
    for name in ("checkpoint.pt", KERNEL):
        lab.put(f"runs/tl/out/{name}", "")
    assert "kept what torch.compile did not write: checkpoint.pt" in lab.launch("exit:0").err
    assert files_in(lab.file("runs/tl/out")) == ["checkpoint.pt"]


@pytest.mark.parametrize("listed", ["out/steps", "~/disk/steps", "own/steps", "~/to-tag/steps"])
def test_outputs_that_clear_names_are_moved_and_not_removed(lab, listed):
    (lab.home / "disk").mkdir()
    lab.configure(links={"out": "~/disk"})
    lab.launch("exit:0", flags=["--wait"])
    (lab.home / "to-tag").symlink_to(lab.file("runs/tl/own"))
    folder = lab.file("runs/tl") / listed.replace("~", str(lab.home))
    lab.file("runs/tl/own").mkdir()
    for name in ("1/checkpoint.pt", KERNEL):
        lab.put(folder / name, "weights")
    lab.configure(clear=[listed])

    assert "moved what may be outputs (1) to" in lab.launch("exit:0").err

    assert not folder.exists()
    [saved] = lab.file("saved").iterdir()
    assert files_in(saved) == ["1/checkpoint.pt"]
    assert (saved / "1/checkpoint.pt").read_text() == "weights"


@in_container
def test_a_cache_that_another_live_run_uses_is_kept(lab):
    lab.launch(tag="a")
    kernel = lab.put(f"/tmp/torchinductor_root/{KERNEL}", "")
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
