"""Each case breaks a link, carries out the very fix that `doctor` printed, and sees it pass."""

import ast
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from dflashctl.operations import doctor
from tests.rig.bare import downloaded, make_bare, missing_for_bare
from tests.rig.damage import configure_container, mount_from_node, on_node, use_the_rigs_lxc_path
from tests.rig.fixes import Report, add_to_sudoers, command_in, paste, run_there, set_in_hosts_yaml
from tests.rig.kinds import in_container
from tests.rig.proxmox import CONTAINER, PASSWORD, PORT, keygen

ACCEPT_KEY = [("(yes/no", "yes\n")]
GO_AHEAD = [("[y/N]", "y\n")]


class Case(NamedTuple):
    check: str
    damage: Callable
    run: str = ""  # words that pick each printed command to run, with `;` between commands
    answers: list = ()  # what the last command asks, and what a user types
    edit: Callable | None = None  # for a fix that is not typed on the laptop
    shows: str = ""  # for a command that only looks: the cause, which it must print
    kind: str = "container-openssh"


def inside(script):
    return lambda lab: lab.sh(script)


def settings(**values):
    return lambda lab: lab.configure(**values)


def pve_conf(text):
    return lambda lab: configure_container(lab, text)


def nothing(lab):
    """The rig starts with this link broken."""


def unknown_key(lab):
    (lab.pve.ssh / "known_hosts").write_text("")


def changed_key(lab):
    (lab.pve.ssh / "known_hosts").write_text(f"[127.0.0.1]:{PORT} {keygen(lab.folder / 'other')}")


def key_not_installed(lab):
    lab.pve.reload_sshd("AuthorizedKeysFile .ssh/authorized_keys")
    for suffix in ("", ".pub"):  # ssh-copy-id takes a key with a usual name
        shutil.copy(lab.pve.ssh / f"key{suffix}", lab.pve.ssh / f"id_ed25519{suffix}")


def allow_sudo(lab, rule):
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write(f"alice ALL=(root) {rule}\n")


def not_root(lab):
    lab.configure(ssh="alice@pve")
    allow_sudo(lab, f"NOPASSWD: {lab.folder}/sbin/pct")


def not_in_sudoers(lab):
    lab.configure(ssh="alice@pve", sudo=True)
    on_node(
        lab,
        f"""
        mkdir /run/sbin; ln -s {lab.folder}/sbin/pct /run/sbin
        mount -t overlay overlay -o lowerdir=/run/sbin:/usr/sbin /usr/sbin
        """,
    )


def stopped_under_sudo(lab):
    not_root(lab)
    lab.configure(sudo=True)
    lab.pve.stop_container()


def frozen(lab):
    use_the_rigs_lxc_path(lab)
    lab.pve.freeze_container()


def small_shm_and_a_password_for_sudo(lab):
    lab.configure(ssh="alice@pve", workspace="/tmp/none")
    allow_sudo(lab, "ALL")
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write("Defaults rootpw\n")
    on_node(lab, "mount -t tmpfs -o size=64m tmpfs /dev/shm")


def small_shm(lab):
    """LXC mounts it from the host's side, so its options name an owner that is not mapped."""
    lab.sh("mount --options-mode ignore -o remount,size=64m /dev/shm")


def another_project(lab):
    lab.run("deploy")
    lab.configure(project="other")


def workspace_of_the_nodes_root(mode):
    return lambda lab: mount_from_node(lab, "/workspace").chmod(mode)


def copy_to_of_the_nodes_root(lab):
    (mount_from_node(lab, "/mnt/shared") / "my code").mkdir()
    lab.configure(copy_to="/mnt/shared/my code")


def link_target_of_the_nodes_root(mode):
    def damage(lab):
        mount_from_node(lab, "/data").chmod(mode)
        lab.configure(links={"data": "/data"})

    return damage


def devices_not_passed_through(lab):
    driver = lab.folder / "driver"
    (driver / "nvidia").mkdir(parents=True)
    (driver / "nvidia/version").write_text("NVRM version: NVIDIA Kernel Module  550.54.14  \n")
    lab.pve.bind(driver, "/proc/driver")
    on_node(
        lab,
        """
        mkdir /run/dev; mount -t tmpfs tmpfs /run/dev; cd /run/dev
        cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx .
        mkdir pts; mount --bind /dev/pts pts
        for name in ctl 0 -uvm; do mknod -m 600 nvidia$name c 1 3; done
        mount --move /run/dev /dev
        """,
    )


def unit_that_others_can_replace(lab):
    lab.configure(on_reboot="resume")
    lab.run("setup", "--yes", "--no-environment")
    lab.sh("chmod 777 /workspace")


def damaged_extension(lab):
    """In an environment with no pip, and at a version that is not the index's newest."""
    lab.sh("python3 -m venv --without-pip '/opt/my env'")
    [packages] = lab.file("/opt/my env").glob("lib/*/site-packages")
    for version, code in (("2.0", "raise ImportError('too new')"), ("1.0", "")):
        info = f"causal_conv1d-{version}.dist-info"
        file = lab.put(f"/root/wheels/causal_conv1d-{version}-py3-none-any.whl", "")
        with zipfile.ZipFile(file, "w") as wheel:
            wheel.writestr("causal_conv1d.py", code)
            metadata = f"Metadata-Version: 2.1\nName: causal-conv1d\nVersion: {version}"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", f"causal_conv1d.py,,\n{info}/METADATA,,\n")
    shutil.unpack_archive(file, packages, "zip")
    (packages / "causal_conv1d.py").write_text("\x7fELF")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/root/wheels"}
    lab.configure(python="/opt/my env/bin/python", env=index)


FULL_DISK = (
    "mount -t tmpfs -o size=9m tmpfs /workspace; cd /workspace; mkdir old; fallocate -l 8m old/a"
)
FULL_SHM = (
    "mount -t tmpfs -o size=2100m,nr_inodes=0 tmpfs /dev/shm; fallocate -l 1300m /dev/shm/old"
)
PASSWORD_FOR = [("assword", f"{PASSWORD}\n")]
REMOUNT = "mount --options-mode ignore -o remount /dev/shm"

CASES = {
    "unknown-key": Case("host-key", unknown_key, "StrictHostKeyChecking", ACCEPT_KEY),
    "changed-key": Case("host-key", changed_key, "ssh-keygen; true", ACCEPT_KEY),
    "no-key": Case("login", key_not_installed, "ssh-copy-id", PASSWORD_FOR),
    "not-root": Case("pct", not_root, edit=set_in_hosts_yaml),
    "no-sudo": Case("pct", not_in_sudoers, edit=add_to_sudoers),
    "stopped": Case("container", stopped_under_sudo, "sudo pct start"),
    "locked": Case("container", pve_conf("lock: backup\n"), "pct unlock"),
    "frozen": Case("container", frozen, "lxc-unfreeze", kind="container-systemd"),
    "wrong-id": Case("container", settings(container=999), "pct list", shows=str(CONTAINER)),
    "other-project": Case("workspace", another_project, edit=set_in_hosts_yaml),
    "unmapped-workspace": Case("workspace", workspace_of_the_nodes_root(0o755), "chown"),
    "open-workspace": Case("workspace", workspace_of_the_nodes_root(0o777), "chown chmod +t"),
    "unmapped-copy-to": Case("copy-to", copy_to_of_the_nodes_root, "chown"),
    "unwritable-link": Case("links", link_target_of_the_nodes_root(0o755), "chown"),
    "full-disk": Case("disk", inside(FULL_DISK), "du -xh --max-depth=2", shows="/workspace/old"),
    "read-only-shm": Case(
        "shm",
        inside("mount --options-mode ignore -o remount,ro /dev/shm"),
        "mount -t tmpfs -o shm /dev/shm",
    ),
    "small-shm": Case("shm", small_shm, REMOUNT),
    "small-shm-sudo": Case(
        "shm", small_shm_and_a_password_for_sudo, REMOUNT, PASSWORD_FOR, kind="ssh-openssh"
    ),
    "full-shm": Case("shm", inside(FULL_SHM), "ls -lS /dev/shm", shows=" old"),
    "shm-over-memory": Case("shm", pve_conf("memory: 512\n"), "pct set --memory"),
    "small-memory": Case("memory", pve_conf("memory: 2048\n"), "pct set --memory"),
    "hostname": Case("hostname", nothing, "sh -c /etc/hosts", kind="container-here"),
    "no-unit": Case(
        "on-reboot", settings(on_reboot="resume"), "setup", GO_AHEAD, kind="container-systemd"
    ),
    "open-unit": Case(
        "on-reboot", unit_that_others_can_replace, edit=run_there, kind="container-systemd"
    ),
    "devices": Case("devices", devices_not_passed_through, "pct set --dev0; pct reboot"),
    "extension": Case("extensions", damaged_extension, "exec -- -m ensurepip pip install"),
}

INSTALL = "apt-get update install -y"
# In this order on one Debian, which starts with none of these packages and no package lists.
ON_BARE_DEBIAN = [
    Case("python3", nothing, f"{INSTALL} python3"),
    Case("tmux", nothing, "dflashctl setup --no-environment", GO_AHEAD),
    Case("tmux", inside("rm /usr/lib/*/libevent_core*"), f"{INSTALL} --reinstall tmux"),
    Case(
        "compiler",
        inside("rm /usr/include/stdlib.h"),
        f"{INSTALL} --reinstall build-essential libc6-dev",
    ),
    Case("compiler", inside("dpkg -P build-essential g++"), f"{INSTALL} build-essential"),
    Case("headers", inside("rm /usr/include/python3*/pyport.h"), f"{INSTALL} --reinstall"),
    Case("headers", inside("apt-get purge -y 'libpython3.*-dev'"), f"{INSTALL} -dev"),
    Case("python", settings(python="/opt/venv/bin/python"), "dflashctl setup", GO_AHEAD),
]


def break_and_fix(lab, case):
    case.damage(lab)
    broken = Report(lab)[case.check]
    assert broken["state"] in ("error", "warning"), broken
    if case.edit:
        case.edit(lab, broken["fix"])
    else:
        *earlier, last = (command_in(broken["fix"], words) for words in case.run.split(";"))
        for command in earlier:
            paste(lab, command)
        assert case.shows in paste(lab, last, case.answers)
    if not case.shows:
        Report(lab).finds(case.check, "ok")


@pytest.mark.parametrize(
    ("lab", "case"), [(c.kind, c) for c in CASES.values()], ids=CASES, indirect=["lab"]
)
def test_the_printed_fix_works(lab, case):
    break_and_fix(lab, case)


@in_container
def test_the_printed_installs_work_on_a_bare_debian(lab, need):
    need(missing_for_bare())
    make_bare(lab, downloaded())
    lab.configure(env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/mnt/wheels"})
    lab.write("requirements.txt", "idna\n")
    for case in ON_BARE_DEBIAN:
        break_and_fix(lab, case)


def test_a_fix_names_the_config_that_doctor_was_given(lab):
    lab.write("my other.yaml", "hosts: {other: {python: env/bin/python}}")
    setup = command_in(Report(lab, "--config", "my other.yaml")["python"]["fix"], "setup")
    assert "make a virtual environment" in paste(lab, f"{setup} --dry-run")


def commands_in_the_source():
    """The fixed words of each command that a check builds with one of Checkup's methods."""
    methods = {"inside", "outside", "as_root", "pct", "apt", "install", "pip", "dflashctl"}
    for file in Path(doctor.__file__).parent.glob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in methods:
                words = {word.value for word in call.args if isinstance(word, ast.Constant)}
                yield f"{file.name}:{call.lineno}", words


def test_each_command_is_run_here_or_listed_in_the_docs_with_the_reason():
    page = (Path(__file__).parents[2] / "docs/setup.md").read_text()
    rows = re.findall(r"^\|(.*)\| \w.* \|$", page.partition("| fix that has not")[2], re.MULTILINE)
    listed = [command for row in rows for command in re.findall(r"`(.*?)`", row)]
    run = [words for case in [*CASES.values(), *ON_BARE_DEBIAN] for words in case.run.split(";")]
    known = [set(command.split()) for command in run + listed]
    found = dict(commands_in_the_source())
    assert len(found) > 20
    assert {at: words for at, words in found.items() if not any(words <= k for k in known)} == {}
