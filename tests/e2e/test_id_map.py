"""In an unprivileged container, only the Proxmox host can repair what an unmapped user owns."""

import pytest

from dflashctl.host.proxmox.ownership import bind_source
from tests.rig.damage import configure_container, mount_from_node, on_node, use_the_rigs_lxc_path
from tests.rig.fixes import command_in, paste
from tests.rig.kinds import in_container, on
from tests.rig.proxmox import MAPPED_ROOT

OWNER = f"{MAPPED_ROOT}:{MAPPED_ROOT}"


def refused_then_fixed(lab, *command):
    error = lab.run(*command, code=3).err
    assert "outside the id map" in error
    fix = command_in(error, f"chown {OWNER}")
    paste(lab, fix)
    return fix


@in_container
def test_deploy_and_launch_print_the_chown_that_lets_them_work(lab):
    tank = mount_from_node(lab, "/mnt/tank")
    for name in ("work", "code", "data/set"):
        (tank / name).mkdir(parents=True)
    (tank / "data").chmod(0o700)
    (tank / "work").chmod(0o700)
    lab.configure(workspace="/mnt/tank/work", copy_to="/mnt/tank/code", command="ls data/")
    lab.configure(links={"data": "/mnt/tank/data"})
    assert refused_then_fixed(lab, "deploy") == f"ssh pve chown {OWNER} {tank}/work"
    assert "warning" not in lab.run("deploy").err
    launch = ("launch", "--tag", "tl", "--wait")
    assert refused_then_fixed(lab, *launch) == f"ssh pve chown -R {OWNER} {tank}/data"
    assert refused_then_fixed(lab, *launch) == f"ssh pve chown {OWNER} {tank}/code"
    lab.run(*launch)

    on_node(lab, f"chown -R 0:0 {tank}/work; chmod 755 {tank}/work")  # as after `cp -r` on the host
    assert refused_then_fixed(lab, *launch) == f"ssh pve chown -R {OWNER} {tank}/work"
    lab.run(*launch)
    assert tank.stat().st_uid == 0


@on("container-fabric")
def test_a_folder_with_no_path_in_the_config_is_reached_through_proc(lab):
    (mount_from_node(lab, "/mnt/tank") / "it's mine").mkdir()
    configure_container(lab, "mp0: local-lvm:vm-200-disk-1,mp=/mnt/tank,size=8G\n")
    use_the_rigs_lxc_path(lab)
    lab.configure(workspace="/mnt/tank/it's mine")
    refused_then_fixed(lab, "deploy")
    lab.run("deploy")


@in_container
def test_chmod_is_advised_only_where_it_would_work(lab):
    tank = mount_from_node(lab, "/workspace")
    tank.chmod(0o777)
    assert f"on the Proxmox host, run `chown {OWNER}` and `chmod +t`" in lab.run("deploy").err
    on_node(lab, f"chown {MAPPED_ROOT + 65534} {tank}")  # a `nobody` that is mapped
    warning = lab.run("deploy").err
    assert "run `chmod +t` on it" in warning
    assert "id map" not in warning
    lab.sh("chmod +t /workspace")


@in_container
def test_a_read_only_mount_is_not_blamed_on_the_id_map(lab):
    lab.configure(workspace="/usr/share/work")
    assert "/usr/share on the host: it is mounted read-only" in lab.run("doctor", code=3).out


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("/data", "/tank/data"),
        ("/data/a/b", "/tank/data/a/b"),
        ("/data/fast/a", "/nvme/a"),
        ("/data/volume/a", None),
        ("/database", None),
        ("/disk", None),
    ],
)
def test_the_hosts_path_comes_from_the_innermost_mount(path, source):
    config = {
        "mp0": "/tank/data,mp=/data",
        "mp1": "mp=/data/fast/,volume=/nvme,ro=0",
        "mp2": "local-zfs:subvol-200-disk-1,mp=/data/volume,size=8G",
        "mp3": "/dev/sdb1,mp=/disk",
    }
    assert bind_source(config, path) == source
