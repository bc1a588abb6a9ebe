import os
import subprocess
import sys

from dflashctl.agent.common import trees
from dflashctl.agent.common.trees import Meter, delete_tree
from tests.rig.proxmox import missing_for_rig


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_the_size_is_that_of_du(tmp_path):
    top = tmp_path / "top"
    os.link(write(top / "a/weights", "x" * 500_000), top / "again")
    (top / "link").symlink_to(write(tmp_path / "outside/big", "x" * 900_000).parent)
    os.truncate(write(top / "sparse"), 1 << 30)
    expected = int(subprocess.check_output(["du", "-sB1", top]).split()[0])
    assert Meter([]).measure(top) == expected


def test_any_depth_is_deleted(tmp_path):
    here = os.open(tmp_path, os.O_RDONLY)
    for _ in range(1500):  # more than Python recurses, and than a path can spell
        os.mkdir("deep", dir_fd=here)
        above, here = here, os.open("deep", os.O_RDONLY, dir_fd=here)
        os.close(above)
    os.close(here)
    assert (delete_tree(tmp_path / "deep"), os.listdir(tmp_path)) == (None, [])


def test_a_folder_that_becomes_a_link_meanwhile_is_not_entered(tmp_path, monkeypatch):
    precious, folder = write(tmp_path / "outside/file"), write(tmp_path / "top/sub/file").parent
    real = trees._list_for_deletion

    def swap(parent, name):
        names = real(parent, name)
        if name == "sub":
            folder.rename(tmp_path / "moved")
            folder.symlink_to(precious.parent)
        return names

    monkeypatch.setattr(trees, "_list_for_deletion", swap)
    assert "top/sub" in delete_tree(tmp_path / "top")
    assert precious.exists()


def test_a_mount_is_left_and_a_read_only_folder_goes(tmp_path, need):
    need(missing_for_rig())
    precious = write(tmp_path / "outside/file")
    write(tmp_path / "top/cache/module/file").parent.chmod(0o500)
    (tmp_path / "top/mount").mkdir()
    program = f"from {trees.__name__} import *; print(delete_tree(Path('top')))"
    # Without its capabilities, root is bound by modes like any user.
    script = 'mount --bind outside top/mount && setpriv --bounding-set=-all "$@"'
    argv = ["unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-c", program]
    problem = subprocess.check_output(argv, cwd=tmp_path, text=True)
    assert "top/mount: Device or resource busy" in problem
    assert (os.listdir(tmp_path / "top"), precious.exists()) == (["mount"], True)
