"""`setup` with the real uv and micromamba in a container, and a src layout in a job."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.rig.damage import files_in
from tests.rig.kinds import in_container, on
from tests.rig.packages import write_channel, write_wheel

PYTHON = "/opt/venv/bin/python"
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/root/wheels", "UV_OFFLINE": "1"}
PYPROJECT = """
[project]
name = "demo"
version = "1"
requires-python = ">=3.9"
dependencies = ["alpha", "lib"]
optional-dependencies.more = ["beta"]
[dependency-groups]
train = ["torch"]
[build-system]
requires = ["no-such-backend"]
build-backend = "no_such_backend"
[tool.uv]
no-index = true
find-links = ["/root/wheels"]
workspace.members = ["lib"]
sources.lib = {workspace = true}
"""
LIB = "[project]\nname = 'lib'\nversion = '1'\ndependencies = ['gamma']\n"
ENVIRONMENT = """
name: ignored
channels: [file:///root/channel]
dependencies:
  - python=3.11
  - tool=1.0
  - pip:
      - -r requirements.txt
      - -e .
"""


@pytest.fixture
def uv(need):
    path = shutil.which("uv", path=Path(sys.executable).parent)
    need(not path and "it needs uv, from the dev extra")
    return path


@pytest.fixture
def micromamba(need):
    path = shutil.which("micromamba")
    need(not path and "it needs micromamba on the PATH")
    return path


def publish(lab, *wheels):
    for wheel in wheels:
        write_wheel(lab.file("/root/wheels"), *wheel.split())


def installed(lab):
    found = lab.file("/opt/venv").glob("lib/*/site-packages/*.dist-info")
    return sorted(path.stem for path in found if not path.name.startswith(("pip", "setuptools")))


@in_container
def test_a_uv_lock_is_installed_by_uv(lab, uv):
    publish(lab, "alpha 1.0", "beta 1.0", "gamma 1.0", "torch 1.0")
    for name, text in (("pyproject.toml", PYPROJECT), ("lib/pyproject.toml", LIB)):
        lab.write(name, text)
        lab.put(f"/root/locked/{name}", text)
    lab.sh(f"cd /root/locked && {uv} lock --offline")
    lab.write("uv.lock", lab.file("/root/locked/uv.lock").read_text())
    publish(lab, "alpha 2.0", "gamma 2.0")
    write_wheel(lab.file("/root/wheels"), "uv", scripts=[uv])
    lab.configure(python=PYTHON, env=OFFLINE)

    # The host has no uv, and the job's environment does not get one.
    assert lab.run("setup", "--yes").out.splitlines()[1:6] == [
        f"  make a virtual environment for {PYTHON}",
        "  pip install uv into a temporary folder, since the host has none",
        f"  uv sync for {PYTHON}, from uv.lock, pyproject.toml, lib/pyproject.toml:",
        "    alpha==1.0",
        "note: --group NAME adds a dependency group of pyproject.toml: train",
    ]
    assert installed(lab) == ["alpha-1.0", "gamma-1.0"]
    assert list(lab.file("/tmp").glob("dflashctl-*")) == []
    before = files_in(lab.pve.rootfs)
    assert lab.run("setup", "--yes").out.startswith("nothing to do")
    assert files_in(lab.pve.rootfs) == before
    checks = {check["id"]: check for check in lab.run("doctor", "--json").json["checks"]}
    assert "run `uv add torch`" in checks["torch"]["fix"]

    # An environment of the user's, with a live run in it, and the host's own uv.
    lab.sh(f"mkdir -p ~/.local/bin && ln -s {uv} ~/.local/bin && rm /opt/venv/dflashctl-setup.json")
    publish(lab, "mine 1.0")
    lab.sh(f"{uv} pip install -p {PYTHON} --no-index -f /root/wheels alpha==2.0 mine")
    lab.launch()
    out = lab.run("setup", "--extra", "more", "--group", "train", "--yes").out
    assert f"  /root/.local/bin/uv sync for {PYTHON}" in out
    assert "a live run uses this environment, and uv may break it: tl" in out
    assert "setup did not build this environment" in out
    everything = ["alpha-1.0", "beta-1.0", "gamma-1.0", "mine-1.0", "torch-1.0"]
    assert installed(lab) == everything

    lab.write("pyproject.toml", PYPROJECT.replace('"alpha"', '"alpha>=2"'))
    assert "run `uv lock` and then setup again" in lab.run("setup", "--yes", code=3).err
    lab.configure(env=OFFLINE | {"UV_FROZEN": "1", "PIP_INDEX_URL": "file:///root/index"})
    assert "uv downloads from the indexes in uv.lock" in lab.run("setup", "--yes").out
    assert installed(lab) == everything

    # uv replaces an environment whose Python was upgraded in place.
    lab.write("pyproject.toml", PYPROJECT)
    lab.sh("sed -i 's/^version_info = .*/version_info = 3.9.1/' /opt/venv/pyvenv.cfg")
    assert "uv would delete /opt/venv" in lab.run("setup", "--yes", code=3).err
    assert installed(lab) == everything


@on("container-fabric")
def test_an_environment_yml_is_installed_by_micromamba_and_pip(lab, micromamba):
    write_channel(lab.file("/root/channel"), ("tool", "1.0"), ("tool", "2.0"), ("other", "1.0"))
    publish(lab, "alpha 1.0", "alpha 2.0", "beta 1.0")
    lab.configure(python=PYTHON, env=OFFLINE)
    lab.write("environment.yml", ENVIRONMENT)
    lab.write("requirements.txt", "alpha<2\n")
    lab.write("pyproject.toml", "[project]\nname = 'demo'\ndependencies = ['beta']\n")

    # Without conda, the project's other files serve, unless this one is named.
    plan = lab.run("setup", "--dry-run", "--json").json
    assert (plan["installer"], plan["requirements"]) == ("pip", ["alpha<2"])
    assert "environment.yml is not used: " in plan["notes"][-1]
    refused = lab.run("setup", "--from", "environment.yml", "--yes", code=3).err
    assert "has no micromamba, mamba or conda" in refused

    shutil.copy(micromamba, lab.folder / "bin")
    lab.put("/etc/ssl/certs/ca-certificates.crt", "")  # micromamba does not start without it
    lab.write("environment.yml", ENVIRONMENT.replace("tool=1.0", "tool=9"))
    failed = lab.run("setup", "--yes", "--json", code=3).json
    assert "micromamba failed with exit code 1: " in failed["error"]
    assert failed["hint"] == "check the names, versions and channels in environment.yml"
    lab.write("environment.yml", ENVIRONMENT)
    assert lab.run("setup", "--yes").out.splitlines()[1:8] == [
        f"  make a conda environment for {PYTHON}",
        f"  /usr/local/bin/micromamba env update for {PYTHON}, "
        "from environment.yml, requirements.txt, pyproject.toml:",
        "    python=3.11",
        "    tool=1.0",
        "  then pip install:",
        "    alpha<2",
        "    beta",
    ]
    in_a_job = ("exec", "--", "sh", "-c", "tool; python -c 'import alpha, beta'")
    assert lab.run(*in_a_job).out == "tool 1.0\nalpha 1.0\nbeta 1.0\n"
    assert lab.run("setup", "--yes").out.startswith("nothing to do")

    # It follows the file and the environment, and keeps what the file no longer names.
    lab.write("environment.yml", ENVIRONMENT.replace("tool=1.0", "other"))
    lab.run("setup", "--yes")
    assert lab.sh("/opt/venv/bin/tool; /opt/venv/bin/other") == "tool 1.0\nother 1.0\n"
    lab.sh("/usr/local/bin/micromamba remove -y -p /opt/venv other")
    assert lab.run("setup", "--dry-run", "--json").json["steps"] == ["requirements"]

    lab.sh("python3 -m venv --without-pip /opt/plain")
    lab.configure(python="/opt/plain/bin/python")
    refused = lab.run("setup", "--from", "environment.yml", "--yes", code=2).err
    assert "/opt/plain/bin/python is not in a conda environment" in refused


def test_each_tag_imports_the_src_layout_of_its_own_release(lab):
    lab.write("pyproject.toml", "[build-system]\n")
    lab.write("src/demo/__init__.py", "import no_such_module\n")
    lab.write("elsewhere/demo.py", "print('an installed copy')\n")
    lab.configure(command="cd / && python3 -m demo", env={"PYTHONPATH": f"{lab.project}/elsewhere"})
    said = lab.launch(tag="old", flags=["--wait"], code=None).err
    assert "src/demo/__init__.py:1 imports no_such_module, which is neither" in said

    lab.write("src/demo/__init__.py", "")
    for tag in ("old", "new"):
        lab.write("src/demo/__main__.py", f"print('the {tag} code')\n")
        lab.launch(tag=tag, flags=["--wait"])
    lab.run("launch", "--from", "old", "--tag", "again", "--wait")
    logs = [lab.log(tag) for tag in ("old", "new", "again")]
    assert logs == ["the old code\n", "the new code\n", "the old code\n"]
    assert lab.run("exec", "--tag", "new", "--", "python3", "-m", "demo").out == "the new code\n"


def test_init_writes_no_requirements_txt_that_would_come_before_an_environment_yml(lab):
    (lab.project / "hosts.yaml").unlink()
    lab.write("environment.yml", "dependencies: [python]\n")
    result = lab.run("init", "--local", "--trainer", "--json").json
    assert result["next"][0] == "dflashctl setup --from requirements-trainer.txt"
    assert not (lab.project / "requirements.txt").exists()
