"""Ways to break a rig for real. Each lasts only as long as the rig's own namespaces."""

import subprocess

from tests.rig.proxmox import CONTAINER, SYSTEM_PATH


def on_node(lab, script):
    command = [*lab.pve.on_host(), "sh", "-ec", script]
    subprocess.run(command, check=True, env={"PATH": SYSTEM_PATH}, cwd="/")


def remove(lab, folder, *names):
    """From a folder that the container has read-only from this machine, with overlay whiteouts."""
    lab.sh(
        f"""
        set -e; d=$(mktemp -d /dev/shm/XXXX); mkdir $d/upper $d/work; cd $d/upper
        for name in {" ".join(names)}; do mkdir -p $(dirname $name); mknod $name c 0 0; done
        mount -t overlay x -o userxattr,lowerdir={folder},upperdir=$d/upper,workdir=$d/work {folder}
        """
    )


def write_to_the_nodes_etc(lab, script):
    """Run it in an /etc that takes writes, and keeps them from this machine's."""
    on_node(
        lab,
        f"""
        mkdir /run/upper /run/work
        mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
        for f in passwd shadow sudoers; do mount --bind {lab.folder}/etc/$f /etc/$f; done
        cd /etc; {script}
        """,
    )


def use_the_rigs_lxc_path(lab):
    """So that LXC's own commands find the containers with no -P, as on Proxmox."""
    write_to_the_nodes_etc(lab, f"mkdir -p lxc; echo lxc.lxcpath={lab.pve.lxc} > lxc/lxc.conf")


def configure_container(lab, text):
    (lab.pve.lxc / str(CONTAINER) / "pve.conf").write_text(text)


def files_in(folder):
    """Each path with its size and time, to show that nothing changed."""
    stats = {path: path.lstat() for path in folder.rglob("*")}
    return {path: (s.st_size, s.st_mtime_ns) for path, s in stats.items() if not path.is_dir()}


def mount_from_node(lab, target):
    """Give the container a new folder of the node's root as `mp0`, and return that folder."""
    source = lab.folder / "tank"
    source.mkdir()
    configure_container(lab, f"mp0: {source},mp={target},backup=0\n")
    lab.pve.bind(source, target)
    return source
