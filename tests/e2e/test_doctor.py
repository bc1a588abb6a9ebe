"""Each link of the chain is broken for real, and `doctor` names it with its fix."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

from tests.rig.damage import configure_container, files_in, on_node, remove, write_to_the_nodes_etc
from tests.rig.fixes import Report
from tests.rig.kinds import in_container, on, on_both_transports
from tests.rig.proxmox import PORT, STOPPED_CONTAINER, keygen
from tests.rig.waiting import wait_for

EXEC = "ssh pve pct exec 200 --"
UPDATE = f"{EXEC} apt-get update && {EXEC} env -u TMPDIR"
MODULE = "550.54.14"
CARD = {"index": 0, "name": "NVIDIA H100"}
VERSION_FILE = (
    f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {MODULE}  Release Build  "
    "(root@pve)  Thu Feb 22 01:44:30 UTC 2024\\nGCC version:  gcc version 12.2.0\\n"
)


@pytest.fixture(autouse=True)
def no_card_of_this_machine(lab):
    if lab.in_container:
        lab.sh("mount -t tmpfs tmpfs /proc/driver")


def load_module(lab):
    lab.sh(f"mkdir /proc/driver/nvidia && printf '{VERSION_FILE}' > /proc/driver/nvidia/version")
    lab.set_gpus(gpus=[CARD])


def pass_through(lab, *names, numbers="1 3"):
    """By default with the numbers of /dev/null, which opens."""
    lab.sh(" && ".join(f"mknod /dev/{name} c {numbers}" for name in names))


@pytest.fixture
def torch_folder(lab, need):
    spec = importlib.util.find_spec("torch")
    need(not spec and "it needs torch")
    lab.configure(python=sys.executable)
    return Path(spec.origin).parent


@on("local", "ssh-fabric", "container-here")
def test_a_sound_host_is_fit_with_no_gpu(lab):
    lab.configure(python="/usr/bin/python3")
    report = Report(lab, code=0)
    for name in ("python3", "bash", "tmux", "python", "workspace", "compiler", "headers"):
        report.finds(name, "ok")
    report.finds("login", "ok" if "ssh" in lab.settings else "skipped")
    report.finds("container", "ok" if lab.in_container else "skipped")
    assert not lab.file("").exists() or list(lab.file("").iterdir()) == []


@in_container
def test_it_changes_nothing_and_prints_a_line_for_each_check(lab, torch_folder):
    before = files_in(lab.pve.rootfs), sorted(lab.file("/tmp").iterdir())
    lab.set_gpus(exit=9, says="NVIDIA-SMI has failed because it couldn't communicate with it")
    out = lab.run("doctor").out
    assert "ok       container   container 200 (ct200) is running\n" in out
    assert (
        "warning  driver      there is no NVIDIA GPU, so jobs run on the CPU\n"
        "                     fix: if there should be one, look for it: ssh pve lspci -d 10de:\n"
        "skipped  devices     there is no GPU\n"
    ) in out
    assert "ok       torch       torch 2." in out
    assert out.splitlines()[-1].startswith("the host is ready: ")
    assert (files_in(lab.pve.rootfs), sorted(lab.file("/tmp").iterdir())) == before


@on_both_transports
def test_ssh_the_host_key_and_the_login(lab):
    lab.configure(ssh="pve:9")
    report = Report(lab, code=3)
    report.finds("ssh", "error", "cannot reach 127.0.0.1 on port 9", "ssh -p 9 pve true")
    assert report.errors == ["ssh"]
    report.finds("extensions", "skipped", "`ssh` failed")

    lab.configure(ssh="pve")
    known = lab.pve.ssh / "known_hosts"
    right = known.read_text()
    known.write_text("")
    Report(lab, code=3).finds("host-key", "error", "is not known", "StrictHostKeyChecking=ask")
    known.write_text(f"[127.0.0.1]:{PORT} {keygen(lab.folder / 'other')}")
    report = Report(lab, code=3)
    report.finds("ssh", "ok")
    report.finds("host-key", "error", "has changed", "ssh-keygen -f")

    known.write_text(right)
    (lab.folder / "etc/authorized_keys").write_text("")
    report = Report(lab, code=3)
    report.finds("host-key", "ok")
    report.finds("login", "error", "refused the login of root", "ssh-copy-id")


@in_container
def test_root_sudo_and_pct(lab):
    lab.configure(ssh="alice@pve")
    Report(lab, code=3).finds("pct", "error", "pct needs root", "`sudo: true`")
    lab.configure(sudo=True)
    Report(lab, code=3).finds("pct", "error", "sudo does not run pct", "NOPASSWD")
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write(f"alice ALL=(root) NOPASSWD: {lab.folder}/sbin/pct\n")
    Report(lab, code=0).finds("pct", "ok", "through sudo")
    lab.configure(container=STOPPED_CONTAINER)
    Report(lab, code=3).finds(
        "container", "error", "is stopped", "ssh alice@pve sudo pct start 201"
    )
    lab.configure(ssh="pve", sudo=False)
    (lab.folder / "sbin/pct").unlink()
    Report(lab, code=3).finds("pct", "error", "there is no pct", "is it a Proxmox host?")


@in_container
def test_a_container_that_is_locked_unknown_or_on_another_node(lab):
    configure_container(lab, "lock: backup\n")
    Report(lab, code=0).finds("container", "warning", "locked for backup", "ssh pve pct unlock 200")
    lab.configure(container=999)
    Report(lab, code=3).finds("container", "error", "there is no container 999", "ssh pve pct list")
    write_to_the_nodes_etc(lab, "mkdir -p pve/nodes/gpu2/lxc; touch pve/nodes/gpu2/lxc/999.conf")
    Report(lab, code=3).finds("container", "error", "is on the node gpu2", "the address of gpu2")


@in_container
def test_with_no_python3_it_still_looks_for_tmux(lab):
    remove(lab, "/usr/bin", "python3", "tmux")
    report = Report(lab, code=3)
    assert report.errors == ["python3", "tmux"]
    fix = f"dflashctl setup -H lab --no-environment\nor by hand: {UPDATE} apt-get install -y"
    report.finds("python3", "error", "is not installed", f"{fix} python3")
    report.finds("tmux", "error", "is not installed", f"{fix} tmux")
    report.finds("disk", "skipped", "`python3` failed")


@in_container
def test_it_goes_on_past_each_failure(lab):
    lab.configure(python="/opt/gone/bin/python", env={"TOKEN": "${NOT_EXPORTED}"})
    lab.put("/root/file", "")
    lab.configure(workspace="/root/file/work")
    lab.sh("mount --bind /dev/null $(realpath /usr/lib/*/libevent_core-*.so.? | head -1)")
    remove(lab, "/usr/bin", "bash", "gcc", "clang")
    report = Report(lab, code=3)
    assert report.errors == ["env", "bash", "tmux", "python", "workspace"]
    report.finds("env", "error", "NOT_EXPORTED, which is not set", "export NOT_EXPORTED=")
    report.finds("tmux", "error", "libevent_core", "--reinstall tmux")
    report.finds("python", "error", "/opt/gone/bin/python is not on the host", "dflashctl setup")
    report.finds("workspace", "error", "cannot write into /root/file", "another `workspace`")
    report.finds("compiler", "warning", "there is no gcc", "install -y build-essential")
    report.finds("torch", "skipped", "`python` failed")


@in_container
def test_an_interpreter_that_does_not_start_and_the_workspace_of_another_project(lab):
    lab.run("deploy")
    lab.env["WHERE"] = "/a/secret/place"
    lab.configure(project="other", env={"PYTHONHOME": "/nowhere", "CC": "${WHERE}"})
    report = Report(lab, code=3)
    report.finds("python", "error", "does not run", "repair it")
    report.finds("workspace", "error", "belongs to the project 'project'", "project: project")
    report.finds("compiler", "warning", "there is no ***,", "CC under `env`")


@in_container
def test_disk_shared_memory_and_memory(lab):
    configure_container(lab, "memory: 512\n")
    Report(lab, code=0).finds("shm", "warning", "count against the 536.9 MB of memory, which is")
    lab.sh("mount -t tmpfs -o size=100m tmpfs /workspace; mount -t tmpfs -o size=64m shm /dev/shm")
    report = Report(lab, code=0)
    report.finds(
        "disk", "warning", "104.9 MB free at /workspace", "du -xh --max-depth=2 /workspace"
    )
    report.finds("shm", "warning", "of 67.1 MB", "size=16G /dev/shm")
    report.finds("memory", "warning", "536.9 MB", "ssh pve pct set 200 --memory 32768")

    configure_container(lab, "")
    lab.sh("head -c 100M /dev/zero > /workspace/all; mount -t tmpfs -o ro shm /dev/shm")
    cgroup = "mkdir -p /sys/fs/cgroup/memory; cd /sys/fs/cgroup; tee {0} memory/{0} <<< '{1}'"
    lab.sh(cgroup.format("memory.max", 2_000_000_000))
    report = Report(lab, code=3)
    report.finds("disk", "error", "0 B free at /workspace")
    report.finds("shm", "error", "missing or read-only", "-t tmpfs")
    report.finds("memory", "warning", "a job may use 2.0 GB, which is too little")

    lab.sh(cgroup.format("memory.max", "max") + ";" + cgroup.format("memory.events", "oom_kill 2"))
    Report(lab).finds("memory", "warning", "2 OOM kills")


@on("container-privileged")  # for mknod
def test_a_card_with_no_kernel_module(lab):
    lab.set_gpus(gpus=[CARD])
    Report(lab).finds("driver", "ok", "nvidia-smi lists GPUs")
    pass_through(lab, "nvidia0")
    Report(lab, code=3).finds("driver", "error", "/dev/nvidia* exists, but the kernel module")
    lab.put("/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    lab.put("/sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")
    lab.set_gpus(exit=9, says="NVIDIA-SMI has failed because it couldn't communicate with it")
    report = Report(lab, code=3)
    report.finds("driver", "error", "1 NVIDIA GPU, but the kernel", "ssh pve modprobe nvidia")
    report.finds("nvidia-smi", "error", "exit code 9", "modprobe nvidia")


@on("container-privileged")  # for mknod
def test_passthrough(lab):
    load_module(lab)
    # The node has a second card, and no nvidia-uvm, as after a reboot.
    on_node(
        lab,
        """
        mkdir /run/dev; mount -t tmpfs tmpfs /run/dev; cd /run/dev
        cp -a /dev/null /dev/zero /dev/urandom /dev/tty .
        for name in ctl 0 1; do mknod nvidia$name c 1 3; done
        mount --move /run/dev /dev
        """,
    )
    configure_container(lab, "dev0: /dev/nvidiactl\n")
    report = Report(lab, code=3)
    report.finds("driver", "ok", MODULE)
    report.finds("devices", "error", "/dev/nvidia1 is missing")
    assert report["devices"]["fix"].splitlines() == [
        "make them: ssh pve nvidia-modprobe -c 0 -u",
        "pass them through: ssh pve pct set 200 --dev1 /dev/nvidia-uvm --dev2 /dev/nvidia0 "
        "--dev3 /dev/nvidia1",
        "restart the container, which ends its runs: ssh pve pct reboot 200",
    ]

    pass_through(lab, "nvidiactl", "nvidia0")
    lab.sh("touch /dev/nvidia-uvm")  # what an optional bind mount leaves when its source is missing
    Report(lab).finds("devices", "error", "/dev/nvidia-uvm is an empty file, not a device")
    lab.sh("rm /dev/nvidia-uvm")
    pass_through(lab, "nvidia-uvm", numbers="60 0")  # a number that is kept for experiments
    Report(lab).finds("devices", "error", "/dev/nvidia-uvm is a device that no driver serves")
    lab.sh("rm /dev/nvidia-uvm")
    pass_through(lab, "nvidia-uvm")
    Report(lab).finds("devices", "ok", "/dev/nvidia-uvm, /dev/nvidia0, /dev/nvidiactl open")
    lab.sh("touch /dev/nvidia1")
    Report(lab).finds("devices", "warning", "/dev/nvidia1 is an empty file")
    lab.sh("mount --bind /dev/nvidiactl /dev/nvidiactl; mount -o remount,bind,nodev /dev/nvidiactl")
    Report(lab).finds("devices", "error", "/dev/nvidiactl is not accessible to this user")


@in_container
def test_the_drivers_library(lab, need):
    need(list(Path("/usr/lib").glob("*/libcuda.so.1")) and "it needs a machine with no libcuda")
    load_module(lab)
    installer = f"{EXEC} sh /root/NVIDIA-Linux-x86_64-{MODULE}.run --no-kernel-module"
    report = Report(lab, code=3)
    report.finds("libraries", "error", "there is no libcuda.so.1", installer)
    report.finds("cuda", "error", "libcuda.so.1: cannot open shared object file", installer)

    def leave_a_cut_library(folder, version):
        lab.put(f"{folder}/libcuda.so.{version}", b"\x7fELF")
        lab.sh(f"ln -s libcuda.so.{version} {folder}/libcuda.so.1")
        lab.configure(env={"LD_LIBRARY_PATH": folder})
        return Report(lab, code=3)

    report = leave_a_cut_library("/opt/old", "535.183.01")
    report.finds("libraries", "error", f"535.183.01, and the kernel module is {MODULE}", installer)
    report = leave_a_cut_library("/opt/right", MODULE)
    report.finds("libraries", "ok", f"/opt/right/libcuda.so.{MODULE}")
    report.finds("cuda", "error", "/opt/right/libcuda.so.1: file too short")
    leave_a_cut_library("/opt/cuda/stubs", "0").finds("libraries", "error", "stub", "LD_LIBRARY")
    lab.env["LIBRARIES"] = "/opt/cuda/stubs"
    lab.configure(env={"LD_LIBRARY_PATH": "${LIBRARIES}"})
    Report(lab, code=3).finds("libraries", "error", "***/libcuda.so.0 is the toolkit's stub")

    lab.sh("mkdir /opt/stuck && mkfifo /opt/stuck/libcuda.so.1")
    lab.configure(env={"LD_LIBRARY_PATH": "/opt/stuck"})
    Report(lab, "--patience", "3").finds("cuda", "error", "no answer in 3s", "ssh pve dmesg")


@in_container
@pytest.mark.parametrize(
    ("scenario", "state", "message", "fix"),
    [
        ({"gpus": [CARD, {**CARD, "index": 1}]}, "ok", "2 GPUs: NVIDIA H100", ""),
        ({}, "error", "finds no GPU", "fix `devices` first"),
        ({"gpus": [{**CARD, "memory.used": "[GPU is lost]"}]}, "error", "0: GPU is lost", "Xid"),
        ({"exit": 255, "says": "Driver/library version mismatch"}, "error", "mismatch", MODULE),
        ({"hang": 600}, "error", "no answer in 10 s", "Xid"),
        (None, "warning", "is not installed", MODULE),
    ],
)
def test_nvidia_smi(lab, need, scenario, state, message, fix):
    load_module(lab)
    if scenario is None:
        need(Path("/usr/bin/nvidia-smi").exists() and "it needs a machine with no nvidia-smi")
        (lab.folder / "bin/nvidia-smi").unlink()
    else:
        lab.set_gpus(**scenario)
    Report(lab).finds("nvidia-smi", state, message, fix)


@in_container
def test_no_torch_is_an_error_only_where_the_project_needs_it(lab):
    lab.sh("python3 -m venv --without-pip /opt/venv")
    lab.configure(python="/opt/venv/bin/python")
    Report(lab, code=0).finds("torch", "warning", "not installed in /opt/venv/bin/python")
    lab.write("requirements.txt", "Torch>=2\n")
    Report(lab, code=3).finds("torch", "error", "requirements.txt names it", "dflashctl setup")


@in_container
def test_a_torch_that_fails_crashes_or_hangs(lab, torch_folder):
    library = torch_folder / "lib/libtorch_global_deps.so"
    version = importlib.metadata.version("torch")
    reinstall = f"{sys.executable} -m pip install --force-reinstall torch=={version}"
    lab.sh(f"touch /root/cut && mount --bind /root/cut {library}")
    Report(lab, code=3).finds("torch", "error", "file too short", reinstall)
    lab.put("/root/cut", (torch_folder / "lib/libc10.so").read_bytes()[:4096])
    Report(lab, code=3).finds("torch", "error", "it crashed (Bus error)", reinstall)
    lab.sh(f"mkfifo /root/stuck && mount --bind /root/stuck {library}")
    report = Report(lab, "--patience", "3", code=3)
    report.finds("torch", "error", "no answer in 3s", "--patience")
    report.finds("headers", "ok")
    assert "python" not in lab.sh("cat /proc/[0-9]*/comm")


@in_container
def test_a_gpu_that_torch_cannot_use(lab, torch_folder):
    load_module(lab)
    report = Report(lab, code=3)
    if "cuda: Optional[str] = None" in (torch_folder / "version.py").read_text():
        report.finds("torch-cuda", "error", "is built without CUDA", "--force-reinstall torch")
    else:
        report.finds("torch-cuda", "skipped", "is built for CUDA")


@in_container
def test_the_compiler_and_the_headers(lab):
    version = lab.sh("python3 -c 'import sys; print(\"%d.%d\" % sys.version_info[:2])'").strip()
    remove(lab, "/usr/include", f"python{version}/pyport.h")
    Report(lab, code=0).finds("headers", "warning", "pyport.h: No such file")
    lab.sh(f"rm /usr/include/python{version}/Python.h")
    remove(lab, "/usr/bin", "g++")
    report = Report(lab, code=0)
    report.finds("headers", "warning", "no Python.h", f"apt-get install -y python{version}-dev")
    report.finds("compiler", "warning", "no C++ compiler")

    load_module(lab)  # with a GPU, Triton needs both
    lab.sh("rm /usr/include/stdlib.h")
    report = Report(lab, code=3)
    report.finds("compiler", "error", "stdlib.h: No such file", "build-essential")
    report.finds("headers", "error", "no Python.h")


@on("ssh-openssh")
def test_a_login_shell_that_prints_and_a_node_that_setup_would_refuse(lab):
    (lab.home / ".bashrc").write_text("echo user=nobody; printf 'no line end'\n")
    on_node(lab, "mount --bind /dev/null /usr/bin/tmux")
    report = Report(lab, code=3)
    report.finds("login", "ok", "as root")
    assert report["tmux"]["fix"] == "ssh pve apt-get update && ssh pve apt-get install -y tmux"


@on("ssh-openssh")
def test_the_agent_and_its_probes_run_on_python_3_9(lab, oldest_python):
    (lab.folder / "bin/python3").symlink_to(oldest_python)
    report = Report(lab, code=0)
    report.finds("python3", "ok", "Python 3.9")
    report.finds("python", "ok", "Python 3.9")
    (lab.folder / "sbin/pct").unlink()
    lab.configure(python="~/env/bin/python")
    assert "environment" in lab.run("setup", "--dry-run", "--json").json["steps"]


@on("ssh-openssh")
def test_a_python3_that_is_too_old(lab, too_old_python):
    (lab.folder / "bin/python3").symlink_to(too_old_python)
    Report(lab, code=3).finds("python3", "error", "Python 3.8", "install a newer one")


@on_both_transports
def test_a_revoked_host_key(lab):
    with (lab.pve.ssh / "known_hosts").open("a") as known:
        known.write(f"@revoked * {lab.pve.host_key}\n")
    Report(lab, code=3).finds("host-key", "error", "revoked", "a new key")


@in_container
def test_a_large_shm_that_is_nearly_full(lab):
    lab.sh("mount -t tmpfs -o size=1100m tmpfs /dev/shm && fallocate -l 400m /dev/shm/left-over")
    Report(lab).finds("shm", "warning", "free")


@in_container
def test_a_connection_that_is_lost_midway(lab):
    load_module(lab)
    lab.set_gpus(hang=60)
    doctor = lab.start("doctor", "--json")
    wait_for(lambda: "nvidia-smi" in lab.sh("cat /proc/[0-9]*/cmdline", check=False))
    lab.pve.cut_connections()
    checks = doctor.finish(code=3).json["checks"]
    assert any("lost the connection" in check["message"] for check in checks)
    assert checks[-1]["state"] == "skipped"
