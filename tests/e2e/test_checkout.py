import subprocess
from pathlib import Path

import pytest

from tests.rig.kinds import in_container, on_three_hosts, under_systemd_as_a_user


def run_once(lab, *actions, **options):
    return lab.launch(
        *actions, "exit:0", **{**options, "flags": ["--wait", *options.get("flags", [])]}
    )


def saved(lab):
    folder = lab.file("saved")
    return {
        str(Path(*path.relative_to(folder).parts[1:])): path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_outputs_survive_a_relaunch_and_a_new_tag_starts_clean(lab):
    lab.write("pkg/old.py", "")
    run_once(lab, "write:model.bin")
    (lab.project / "pkg/old.py").unlink()

    assert "tl keeps its earlier outputs: model.bin" in run_once(lab).err

    assert sorted(path.name for path in lab.file("runs/tl").iterdir()) == ["job.py", "model.bin"]
    assert "earlier outputs" not in run_once(lab, tag="new").err
    assert [path.name for path in lab.file("runs/new").iterdir()] == ["job.py"]
    assert saved(lab) == {}


def test_fresh_moves_outputs_aside(lab):
    run_once(lab, "write:model.bin")
    assert "moved the earlier outputs (model.bin)" in run_once(lab, flags=["--fresh"]).err
    assert [path.name for path in lab.file("runs/tl").iterdir()] == ["job.py"]
    assert saved(lab)["model.bin"] == "output"


def test_a_file_edited_on_the_host_is_saved_before_it_is_replaced_or_removed(lab):
    for name in ("replaced.txt", "removed.txt"):
        lab.write(name, "deployed")
    run_once(lab, "write:becomes_folder")
    for name in ("replaced.txt", "removed.txt"):
        lab.put(f"runs/tl/{name}", f"edit of {name}")
    (lab.project / "removed.txt").unlink()
    lab.write("becomes_folder/inner.txt", "")

    assert "differed from what dflashctl wrote" in run_once(lab).err

    assert saved(lab) == {
        "replaced.txt": "edit of replaced.txt",
        "removed.txt": "edit of removed.txt",
        "becomes_folder": "output",
    }
    # The edit reached neither the stored release nor the new checkout.
    assert lab.file("runs/tl/replaced.txt").read_text() == "deployed"
    assert not lab.file("runs/tl/removed.txt").exists()


def test_a_checkout_never_writes_through_a_link(lab):
    outside = lab.put(f"{lab.scratch}/outside/config.txt", "precious")
    lab.file("runs/tl").mkdir(parents=True)
    lab.file("runs/tl/pkg").symlink_to(outside.parent)
    lab.write("pkg/config.txt", "deployed")
    run_once(lab)
    assert outside.read_text() == "precious"
    assert lab.file("runs/tl/pkg/config.txt").read_text() == "deployed"


def test_links_follow_the_settings(lab):
    first, second = (lab.put(f"{lab.scratch}/{name}/rows", name).parent for name in ("a", "b"))
    lab.configure(links={"data": str(first), "old": str(first)})
    run_once(lab)
    lab.configure(links={"data": str(second)})
    assert "earlier outputs" not in run_once(lab).err
    assert lab.file("runs/tl/data/rows").read_text() == "b"
    assert not lab.file("runs/tl/old").exists()
    assert (first / "rows").read_text() == "a"


@on_three_hosts
def test_an_existing_start_script_runs_unchanged(lab):
    fixed = lab.scratch
    lab.put(f"{fixed}/datasets/rows.txt", "row one")
    lab.put(f"{fixed}/job.py", "the hand-pushed version")
    lab.put(f"{fixed}/unrelated.txt", "kept")
    script = f'#!/bin/bash\nset -e\npython3 {fixed}/job.py "say:$(cat data/rows.txt)"\n'
    lab.write("start_training.sh", script, mode=0o755)
    lab.configure(
        copy_to=fixed, links={"data": f"{fixed}/datasets"}, command=f"{fixed}/start_training.sh"
    )

    lab.launch(flags=["--wait"])

    assert "row one" in lab.log()
    assert saved(lab) == {"job.py": "the hand-pushed version"}
    assert lab.file(f"{fixed}/unrelated.txt").read_text() == "kept"


def test_copy_to_deletes_nothing_and_spares_another_live_run(lab):
    lab.configure(copy_to=lab.scratch)
    lab.write("config.txt", "one")
    lab.write("dropped.txt", "")
    lab.launch(tag="a")
    (lab.project / "dropped.txt").unlink()
    run_once(lab, tag="b", flags=["--session", "side"])

    lab.write("config.txt", "two")
    refused = lab.launch(tag="b", flags=["--session", "side"], code=1).err

    assert "the live run a uses other versions of config.txt" in refused
    assert (lab.home / "config.txt").read_text() == "one"
    lab.launch(tag="a")
    assert (lab.home / "config.txt").read_text() == "two"
    assert (lab.home / "dropped.txt").exists()


def test_private_files_stay_private(lab):
    lab.write(".env", "")
    lab.write("keys.txt", "new")
    replaced = lab.put(f"{lab.scratch}/keys.txt", "old", mode=0o600)
    lab.configure(files=[".env", "keys.txt", "job.py"], copy_to=lab.scratch)
    run_once(lab)
    assert [p.stat().st_mode & 0o777 for p in (replaced, lab.file("runs/tl/.env"))] == [0o600] * 2


def test_fresh_says_that_it_moves_nothing_behind_a_link(lab):
    model = lab.put(f"{lab.home}/disk/model", "earlier")
    lab.configure(links={"out": str(model.parent)})
    lab.launch("exit:0")
    said = lab.launch("exit:0", flags=["--fresh"]).err
    assert f"--fresh moves nothing behind `links` (out -> {model.parent})" in said
    assert lab.file("runs/tl/out").readlink() == model.parent
    assert model.read_text() == "earlier"


@in_container
@pytest.mark.parametrize(
    ("target", "saved"),
    [("/root/tl", "/workspace/saved"), ("/dev/shm/tl", "/dev/shm/tl/.dflashctl-saved")],
)
def test_fresh_keeps_a_tags_folder_that_is_a_link_and_copies_to_no_other_disk(lab, target, saved):
    lab.sh(f"mkdir -p {target} /workspace/runs; ln -s {target} /workspace/runs/tl")
    lab.launch("write:model", "exit:0")
    for _ in range(2):
        said = lab.launch("write:model", "exit:0", flags=["--fresh", "--wait"]).err
        assert "moved the earlier outputs (model) to /workspace/" in said
        assert f"/workspace/runs/tl stays a link to {target}" in said
    assert lab.sh("readlink /workspace/runs/tl") == f"{target}\n"
    assert len(lab.sh(f"ls {target}/model {saved}/tl.*/model").split()) == 3


@under_systemd_as_a_user
def test_an_unreadable_file_or_folder_does_not_end_a_launch(lab):
    run_once(lab)
    lab.sh(f"cd {lab.workspace}/runs/tl && mkdir -m 0 lost+found && chmod 0 job.py")
    said = run_once(lab).err
    assert "keeps its earlier outputs: lost+found/" in said
    assert "job.py in " in said
    assert len(list(lab.file("saved").glob("*/job.py"))) == 1


def test_a_release_may_be_nested_deeper_than_python_recurses(lab):
    deep = "d/" * 1100
    subprocess.run(f"mkdir -p {deep} && echo 1 > {deep}a.txt", shell=True, cwd=lab.project)
    try:
        run_once(lab)
        assert lab.file(f"runs/tl/{deep}a.txt").read_text() == "1\n"
    finally:  # pytest could not remove them
        subprocess.run(["rm", "-rf", "d", lab.file("runs")], cwd=lab.project, check=True)
