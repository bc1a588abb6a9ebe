import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from dflashctl import connect
from tests.rig.damage import configure_container, files_in
from tests.rig.kinds import in_container, on

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def no_hosts_yaml(lab):
    (lab.project / "hosts.yaml").unlink()


def settings(lab):
    return connect(config=lab.project / "hosts.yaml").config.settings


def answer(terminal, *dialogue):
    for question, keys in dialogue:
        terminal.expect(question)
        terminal.type(keys + "\n")


@in_container
def test_it_lists_containers_and_environments_and_asks(lab):
    configure_container(lab, "hostname: trainbox\nlock: backup\n")
    for name in ("a-plain", "with torch"):
        lab.sh(f"python3 -m venv --without-pip '/opt/{name}'")
    [packages] = lab.file("/opt/with torch").glob("lib/*/site-packages")
    (packages / "torch-2.11.0+cu128.dist-info").mkdir()
    terminal = lab.terminal("init")
    answer(
        terminal,
        ("The ssh host", "not a host"),
        ("is not [user@]host", "pve"),
        ("The container [200]", "7"),
        ("type an id or a name", "trainbox"),
        ("The job's Python [1]", ""),
        ("Copy the bundled", "n"),
        ("The job's command", "python job.py # [red]: x"),
    )
    assert terminal.finish() == 0
    seen = " ".join(terminal.text.split())
    assert "200 trainbox running 201 ct201 stopped" in seen
    assert "1 /opt/with torch/bin/python Python 3." in seen
    assert "torch 2.11.0+cu128 2 " in seen
    assert re.search(r"/opt/a-plain/bin/python Python 3\.\d+ no torch", seen)
    written = settings(lab)
    assert (written.ssh, written.container, written.sudo) == ("pve", 200, False)
    assert (written.python, written.command) == (
        "/opt/with torch/bin/python",
        "python job.py # [red]: x",
    )
    assert lab.launch(flags=["--json"]).json["state"] == "running"


@in_container
def test_a_user_with_sudo_and_a_stopped_container(lab):
    with (lab.folder / "etc/sudoers").open("a") as sudoers:
        sudoers.write(f"alice ALL=(root) NOPASSWD: {lab.folder}/sbin/pct\n")
    terminal = lab.terminal("init", "--ssh", "alice@pve")
    answer(terminal, ("The container", "201"), ("The job's Python [1]", ""), ("Copy the", "y"))
    assert terminal.finish() == 0
    assert "container 201 on pve is stopped" in terminal.text
    written = settings(lab)
    assert (written.container, written.sudo, written.python) == (201, True, "/opt/venv/bin/python")
    assert (lab.project / "trainer/__main__.py").is_file()


@on("ssh-openssh")
def test_a_plain_host_and_one_out_of_reach(lab):
    (lab.folder / "sbin/pct").unlink()
    lab.write("train.py", "")
    before = files_in(lab.project)
    terminal = lab.terminal("init", "--ssh", "pve:9")
    assert terminal.finish() == 3
    assert "--yes" in terminal.text
    assert files_in(lab.project) == before

    terminal = lab.terminal("init", "--ssh", "pve")
    answer(terminal, ("The job's Python", "~/env/bin/python"), ("[python train.py]", ""))
    assert terminal.finish() == 0
    assert "The container" not in terminal.text
    assert (settings(lab).python, settings(lab).command) == ("~/env/bin/python", "python train.py")


@pytest.mark.parametrize(("key", "code"), [("\x03", 130), ("\x04", 1)])
def test_a_person_who_leaves(lab, key, code):
    terminal = lab.terminal("init")
    answer(terminal, ("The ssh host", ""))
    terminal.expect("The job's Python")
    terminal.type(key)
    assert terminal.finish() == code
    assert [path.name for path in lab.project.iterdir()] == ["job.py"]


def test_with_flags_it_asks_nothing_and_connects_nowhere(lab):
    terminal = lab.terminal("init", "--ssh", "root@pve.example.com", "--container", "200")
    assert terminal.finish() == 0
    text = (lab.project / "hosts.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=./hosts.schema.json\n")
    assert (lab.project / "hosts.schema.json").read_bytes() == (
        ROOT / "dflashctl/config/hosts.schema.json"
    ).read_bytes()
    assert "host lab: container 200 on root@pve.example.com" in lab.run("check").err


def test_it_replaces_nothing_unless_forced_and_then_keeps_a_copy(lab):
    lab.write("trainer/__init__.py", "mine")
    lab.write("requirements.txt", "mine")
    before = files_in(lab.project)
    assert "would replace trainer/__init__.py" in lab.run("init", "--trainer", code=1).err
    assert files_in(lab.project) == before

    lab.write("hosts.yaml", "first")
    assert "hosts.yaml exists" in lab.run("init", code=1).err
    result = lab.run("init", "--trainer", "--force", "--json").json
    assert result["saved"] == ["trainer/__init__.py.bak", "hosts.yaml.bak"]
    assert result["next"][0] == "dflashctl setup --from requirements-trainer.txt"
    assert lab.run("init", "--force", "--json").json["saved"] == ["hosts.yaml-2.bak"]
    kept = ("hosts.yaml.bak", "trainer/__init__.py.bak", "requirements.txt")
    assert [(lab.project / name).read_text() for name in kept] == ["first", "mine", "mine"]

    lab.write("hosts.schema.json", '{"title": "dflashctl hosts.yaml"}')
    assert lab.run("init", "--schema", "--json").json["written"] == ["hosts.schema.json"]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--container", "7"], "--container: Input should be greater than or equal to 100"),
        (["--ssh", "a b"], "--ssh: 'a b' is not [user@]host"),
        (["-H", "a: b"], "cannot name a host"),
        (["--local", "--ssh", "pve"], "--local goes with neither"),
        (["--recipe", "../hosts"], "pick one of qwen3-8b, "),
        (["--command", b"caf\xe9"], "--command: "),
    ],
)
def test_a_wrong_flag_writes_nothing(lab, flags, text):
    assert text in lab.run("init", *flags, code=2).err
    assert [path.name for path in lab.project.iterdir()] == ["job.py"]


def test_the_wheel_carries_the_trainer_past_another_of_that_name(lab, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    installed = tmp_path / "installed"
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(installed)
    (installed / "trainer/__init__.py").write_text("raise SystemExit('the other trainer')")
    lab.env["PYTHONPATH"] = str(installed)
    (installed / "dflashctl/bundled/examples/prompts.jsonl").write_text("of the wheel")
    lab.run("init", "--trainer", "--python", sys.executable)
    del lab.env["PYTHONPATH"]

    assert (lab.project / "examples/prompts.jsonl").read_text() == "of the wheel"
    ours = {path.relative_to(ROOT): path.read_bytes() for path in ROOT.glob("trainer/**/*.py")}
    assert {name: (lab.project / name).read_bytes() for name in ours} == ours
    assert "torch>=" in (lab.project / "requirements.txt").read_text()
    lab.launch("--help", flags=["--wait", "--no-smoke"])
    assert "--drafter-devices" in lab.log()


def test_a_newer_trainer_over_an_older_copy_names_the_files_that_it_hides(lab):
    for name in ("data.py", "mine.py"):
        lab.write(f"trainer/{name}", "edited = True")
    result = lab.run("init", "--local", "--trainer", "--force", "--json").json
    hidden, leftover = result["notes"]
    assert "hides trainer/data.py" in hidden
    assert "trainer/mine.py" in leftover
    assert (lab.project / "trainer/data.py").read_text() == "edited = True"


@pytest.mark.parametrize("with_git", [True, False])
def test_the_copied_trainer_is_deployed_whole_whatever_the_project_ignores(lab, with_git):
    if with_git:
        subprocess.run(["git", "init", "-q", lab.project], check=True)
    lab.write(".gitignore", "target/\ndata/\ncheckpoint*\n")
    written = lab.run("init", "--local", "--trainer", "--force", "--json").json["written"]
    deployed = lab.run("deploy", "--dry-run", "--no-check", "--json").json["changed"]
    code = {name for name in written if name.startswith("trainer/")}
    assert "trainer/data/rows.py" in code
    assert code <= set(deployed)
