"""`setup` installs only in containers here, so no test can change the machine that runs it."""

import signal

import pytest

from dflashctl import connect
from dflashctl.agent.common.errors import CheckFailed
from dflashctl.host.connection import Host
from dflashctl.operations import setup as operation
from tests.rig.bare import downloaded, make_bare, missing_for_bare
from tests.rig.damage import files_in, on_node, remove
from tests.rig.kinds import in_container, on
from tests.rig.packages import write_wheel
from tests.rig.waiting import wait_for

PYTHON = "/opt/venv/bin/python"
SECRET = "s3cret-of-the-laptop"


@pytest.fixture
def bare(lab, need):
    need(missing_for_bare())
    make_bare(lab, downloaded())
    lab.configure(python=PYTHON, env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/mnt/wheels"})
    lab.write("requirements.txt", "pyyaml\n")
    return lab


def publish(lab, name, version="1.0"):
    """A wheel with one module, where the container's pip looks."""
    write_wheel(lab.file("/root/wheels"), name, version)
    lab.configure(python=PYTHON, env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/root/wheels"})


@in_container
def test_a_bare_debian_becomes_fit_and_runs_a_job(bare):
    lab = bare
    lab.write("requirements.txt", "-r more/base.txt\r\n-e .[net]  # ours\r\n".encode("utf-16"))
    lab.write("more/base.txt", "\ufeffPyYAML>=6\r\n")
    lab.write("pyproject.toml", "[project]\nname = 'p'\noptional-dependencies.net = ['idna']\n")
    assert lab.sh("command -v python3 tmux gcc", check=False) == ""
    assert "error    python3 " in lab.run("doctor", code=3).out

    before = files_in(lab.pve.rootfs)
    unasked = lab.run("setup", code=1)
    assert unasked.out.splitlines()[:6] == [
        "the plan, for Debian GNU/Linux 12 (bookworm):",
        "  apt-get install python3 python3-venv python3-dev ca-certificates tmux build-essential",
        f"  make a virtual environment for {PYTHON}",
        f"  pip install for {PYTHON}, from requirements.txt, more/base.txt, pyproject.toml:",
        "    PyYAML>=6",
        "    idna",
    ]
    assert "nothing was changed" in unasked.err
    assert lab.run("setup", "--dry-run", "--yes").out == unasked.out
    assert files_in(lab.pve.rootfs) == before

    done = lab.run("setup", "--yes", "--json")
    assert done.json["applied"]
    assert "Setting up tmux" in done.err
    assert "Successfully installed" in done.err

    states = {c["id"]: c["state"] for c in lab.run("doctor", "--json").json["checks"]}
    assert {states[name] for name in ("python3", "tmux", "python", "compiler", "headers")} == {"ok"}
    after = files_in(lab.pve.rootfs)
    assert lab.run("setup", "--yes").out.startswith("nothing to do")
    assert files_in(lab.pve.rootfs) == after

    lab.configure(command="python -c 'import idna, yaml; print(yaml.__file__)'")
    lab.launch(flags=["--wait"])
    assert "/opt/venv/lib/python3.11/site-packages/yaml" in lab.log()

    # An apt-get that has begun finishes, though the user leaves and the connection drops.
    lab.sh("dpkg --purge tmux")
    hold = "echo holding; until test -e /root/go; do sleep 0.05; done; seq 100000"
    lab.put("/etc/apt/apt.conf.d/hold", f'DPkg::Pre-Invoke {{"{hold}";}};\n')
    left = lab.start("setup", "--yes")
    wait_for(lambda: "holding" in left.err)
    left.signal(signal.SIGINT)
    left.finish(None)
    lab.pve.cut_connections()
    lab.put("/root/go", "")
    wait_for(lambda: "apt-get" not in lab.sh("cat /proc/[0-9]*/comm", check=False))
    assert lab.run("setup").out.startswith("nothing to do")


@on("container-fabric")
def test_apt_takes_the_jobs_proxy_and_keeps_its_secret(bare):
    lab = bare
    lab.put("/etc/apt/sources.list", "deb http://mirror.example.com/debian bookworm main\n")
    lab.put("/etc/apt/apt.conf.d/quick", 'Acquire::Retries "0";\n')
    lab.env["PASSWORD"] = SECRET
    lab.configure(env={"HTTP_PROXY": "http://me:${PASSWORD}@127.0.0.1:9"})
    result = lab.run("setup", "--yes", code=3)
    assert " to 127.0.0.1:9" in result.err
    assert "error: apt-get failed with exit code 100: E: " in result.err
    assert "the host does not reach its mirror" in result.err
    assert SECRET not in result.out + result.err + str(lab.pve.pct_calls())

    lab.configure(python=None)
    assert f"set `python: {PYTHON}`" in lab.run("setup", "--yes", code=2).err
    plan = lab.run("setup", "--no-environment", "--dry-run", "--json").json
    assert plan["steps"] == ["packages"]


@in_container
def test_it_asks_and_then_follows_the_project(lab):
    for name, version in (("alpha", "1.0"), ("alpha", "2.0"), ("beta", "1.0")):
        publish(lab, name, version)
    lab.write("requirements.txt", "-c pins.txt\nalpha\n")
    lab.write("pins.txt", "alpha<2\n")
    for answer, code in (("\n", 1), ("y\n", 0)):
        assert not lab.file("/opt/venv").exists()
        terminal = lab.terminal("setup")
        terminal.expect("Go ahead? [y/N]")
        terminal.type(answer)
        wait_for(lambda t=terminal: "nothing was" in t.text or "installed the" in t.text, 200)
        assert terminal.finish() == code
    assert lab.sh(f"{PYTHON} -m alpha") == "alpha 1.0\n"
    assert lab.run("setup", "--json").json["steps"] == []

    lab.sh("rm -r /opt/venv/lib/*/site-packages/alpha*")
    assert lab.run("setup", "--dry-run", "--json").json["steps"] == ["requirements"]

    lab.launch()
    lab.write("pyproject.toml", "[project]\nname = 'p'\noptional-dependencies.b = ['beta']\n")
    out = lab.run("setup", "--extra", "b", "--yes").out
    assert "a live run uses this environment, and pip may break it: tl" in out
    assert lab.sh(f"{PYTHON} -m alpha; {PYTHON} -m beta") == "alpha 1.0\nbeta 1.0\n"


@in_container
def test_pip_fails_in_the_open_with_its_secrets_masked(lab):
    lab.sh("python3 -m venv --without-pip /opt/venv")  # as uv makes them
    lab.env["TOKEN"] = SECRET
    index = "http://127.0.0.1:9/${TOKEN}/simple"
    lab.configure(
        python=PYTHON, env={"PIP_INDEX_URL": index, "PIP_RETRIES": "1", "PIP_TIMEOUT": "1"}
    )
    lab.write("requirements.txt", "--extra-index-url http://me:in-the-file@127.0.0.1:9\nalpha\n")
    result = lab.run("setup", "--yes", "--json", code=3)
    assert "Looking in indexes: http://127.0.0.1:9/***/simple" in result.err
    assert "No matching distribution found for alpha" in result.json["error"]
    assert "does not reach the package index" in result.json["hint"]
    everything = result.out + result.err + str(lab.pve.pct_calls())
    assert SECRET not in everything
    assert "in-the-file" not in everything
    assert lab.sh(f"grep -rl -e {SECRET} -e in-the-file /tmp /root /opt/venv", check=False) == ""
    assert lab.run("setup", "--dry-run", "--json").json["steps"] == ["requirements"]


@in_container
@pytest.mark.parametrize(
    ("python", "code", "text"),
    [
        (None, 2, "`python` is not set"),
        ("/usr/bin/python3", 2, "it is no virtual or conda environment"),
        ("/opt/python", 2, "end in /bin/python"),
        ("/root/bin/python", 3, "/root holds other files"),
        ("/opt/venv/bin/python3.99", 3, "the host has no python3.99"),
    ],
)
def test_a_python_that_it_will_not_install_into(lab, python, code, text):
    lab.put("/root/mine", "")
    lab.write("requirements.txt", "alpha\n")
    lab.configure(python=python)
    before = files_in(lab.pve.rootfs)
    assert text in lab.run("setup", "--yes", code=code).err
    assert files_in(lab.pve.rootfs) == before


@in_container
def test_it_plans_only_what_is_missing_and_needs_apt_for_that(lab):
    version = lab.sh("python3 -c 'import sys; print(\"%d.%d\" % sys.version_info[:2])'").strip()
    remove(lab, "/usr/include", f"python{version}/Python.h")
    remove(lab, f"/usr/lib/python{version}", "ensurepip")
    remove(lab, "/usr/bin", "git")
    lab.configure(python=PYTHON)
    lab.write("requirements.txt", "alpha @ git+https://git.example.com/alpha\n")
    packages = lab.run("setup", "--dry-run", "--json").json["packages"]
    assert packages == ["git", f"python{version}-venv", f"python{version}-dev"]
    lab.sh("rm /usr/bin/apt-get")
    assert "has no apt-get" in lab.run("setup", "--dry-run", code=3).err


def test_a_plan_is_not_applied_once_the_requirements_have_changed(lab):
    lab.write("requirements.txt", "alpha\n")
    lab.configure(python="env/bin/python")
    with Host(connect(config=lab.project / "hosts.yaml").config, print) as host:
        plan = operation.plan(host, (), (), True)
        lab.write("requirements.txt", "beta\n")
        with pytest.raises(CheckFailed, match=r"requirements\.txt changed after the plan"):
            operation.apply(host, plan | {"steps": ["environment", "requirements"]}, print)
    assert not (lab.project / "env").exists()


@on("ssh-openssh")
def test_it_refuses_a_proxmox_node_and_needs_root_elsewhere(lab):
    assert "pve is a Proxmox node" in lab.run("setup", "--dry-run", code=3).err
    (lab.folder / "sbin/pct").unlink()
    on_node(lab, "mount --bind /dev/null /usr/bin/tmux")
    lab.configure(ssh="alice@pve")
    assert "as root, and then setup again: apt-get install tmux" in (
        lab.run("setup", "--dry-run", code=3).err
    )
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write("alice ALL=(root) NOPASSWD: ALL\n")
    lab.write("requirements.txt", "")
    assert lab.run("setup", "--dry-run").out.splitlines()[1:] == [
        "  sudo apt-get install tmux",
        "note: requirements.txt names no package, so pip has no work",
    ]
