"""Commands that between them use every dependency of the CLI.

scripts/test-lowest runs this on the oldest Python and releases that pyproject.toml allows.
A new dependency needs a command here that uses it.
"""

import gzip
import subprocess
import sys

from matplotlib import image

from tests.rig.kinds import on, on_both_transports
from tests.rig.proxmox import keygen

TRAIN = "for step, loss in enumerate((3, 2, 1), 1):\n    print(f'step={step}/3 loss={loss}')\n"


@on_both_transports
def test_from_init_to_a_plot(lab):
    """typer, pydantic, pyyaml, rich, fabric, paramiko, plotille and matplotlib."""
    (lab.project / "hosts.yaml").unlink()
    lab.write("train.py", TRAIN)
    place = ["--ssh", "pve", "--container", "200", "--python", "/usr/bin/python3"]
    lab.run("init", *place, "--command", "python3 train.py")
    assert "container: 200" in (lab.project / "hosts.yaml").read_text()
    lab.configure(command="python3 train.py")

    lab.run("launch", "--deploy", "--tag", "tl")
    assert lab.run("watch").out.splitlines()[-1] == "step=3/3 loss=1"
    assert "succeeded" in lab.run("status").out
    assert "succeeded" in lab.run("runs").out
    assert "succeeded" in lab.run("top", "--once").out
    assert "┤" in lab.run("plot").out
    lab.run("plot", "-o", "loss.png")
    assert image.imread(lab.project / "loss.png").std() > 0
    lab.run("pull", "train.py")
    assert (lab.project / "outputs/tl/train.py").read_text() == TRAIN


def test_help_and_mistakes(lab):
    """typer, click and pydantic, where they explain themselves."""
    assert "launch" in lab.run("--help").out
    assert "--tag" in lab.run("launch", "--help").out
    assert "--no-such-flag" in lab.run("status", "--no-such-flag", code=2).err
    lab.configure(restarts="many")
    assert "restarts" in lab.run("status", code=2).err


def test_the_checks_of_a_deploy(lab):
    """pathspec, pyflakes and libcst."""
    lab.write(".gitignore", "*.tmp\n!kept.tmp\n")
    for name in ("left-out.tmp", "kept.tmp"):
        lab.write(name, "")
    lab.write("typo.py", "prnt(1)\n")
    lab.write("newer.py", "type Pair = tuple[int, int]\n")
    deployed = lab.run("deploy", "--json").json
    assert [name for name in deployed["changed"] if name.endswith(".tmp")] == ["kept.tmp"]
    said = lab.run("check").err
    assert "undefined name 'prnt'" in said
    assert ("newer.py" in said) == (sys.version_info < (3, 12))


def test_the_requirements_of_a_project(lab):
    """tomli, packaging and pip-requirements-parser."""
    lab.configure(python="env/bin/python")
    lab.write("pyproject.toml", "[project]\nname = 'p'\ndependencies = ['alpha>=1']\n")
    assert "requirements" in lab.run("setup", "--dry-run", "--json").json["steps"]
    lab.write("requirements.txt", "-e .\nbeta  # why\n")
    assert lab.run("setup", "--dry-run", "--json").json["requirements"] == ["alpha>=1", "beta"]
    lab.write("pyproject.toml", "[dependency-groups]\na = [{include-group = 'b'}]\nb = ['gamma']\n")
    plan = lab.run("setup", "--group", "a", "--dry-run", "--json").json
    assert plan["requirements"] == ["beta", "gamma"]
    lab.write("pyproject.toml", "[project\n")
    assert "pyproject.toml" in lab.run("setup", "--dry-run", code=2).err


def test_a_log_file(lab):
    """charset-normalizer and filetype."""
    lab.write("wide.log", gzip.compress("🚀 step=7/9 loss=1.5\n".encode("utf-16-le")))
    assert lab.run("diagnose", "wide.log", "--json").json["progress"]["step"] == 7
    lab.write("packed.log", b"\x28\xb5\x2f\xfd" + bytes(9))
    assert "its type is zst" in lab.run("diagnose", "packed.log", code=2).err


@on("ssh-fabric")
def test_a_host_certificate(lab):
    """cryptography."""
    authority, key = lab.folder / "ca", lab.folder / "etc/host_key"
    (lab.pve.ssh / "known_hosts").write_text(f"@cert-authority * {keygen(authority)}")
    sign = ["-s", authority, "-I", "pve", "-h", "-n", "127.0.0.1", f"{key}.pub"]
    subprocess.run(["ssh-keygen", "-q", *sign], check=True)
    lab.pve.reload_sshd(f"HostCertificate {key}-cert.pub")
    assert lab.run("deploy", "--json").json["changed"] == ["job.py"]
