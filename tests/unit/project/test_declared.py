"""Which file declares the environment, and what uv, conda and pip are given of it."""

import re

import pytest
import yaml

from dflashctl.agent.common.errors import UsageError
from dflashctl.project.declared import read_requirements

PYPROJECT = """
[project]
name = "demo"
dependencies = ["tqdm"]
optional-dependencies.fast = ["triton"]
[dependency-groups]
dev = ["pytest"]
Big_Train = ["torch", "demo[fast]", {include-group = "dev"}]
"""
LOCK = """
[[package]]
name = "demo"
source = { editable = "." }
[[package]]
name = "tqdm"
version = "4.66.1"
source = { registry = "https://pypi.example.com/simple" }
[[package]]
name = "pytest"
version = "8.0"
source = { registry = "/wheels" }
"""
CONDA = "dependencies:\n  - python=3.10\n  - conda-forge::pytorch\n"
UV = {"uv.lock": LOCK, "pyproject.toml": PYPROJECT}
ALL = {**UV, "requirements.txt": "idna\n", "environment.yml": CONDA}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def read(root):
    def read(files, *named, **options):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_requirements(root, [root / name for name in named], **options)

    return read


def with_package(source):
    return f'{LOCK}[[package]]\nname = "lib"\nsource = {{ {source} }}\n'


def test_the_first_usual_file_wins_and_the_others_are_named(read, root):
    read(ALL)
    for first, installer, unused in (
        ("requirements.txt", "pip", ["uv.lock", "environment.yml"]),
        ("uv.lock", "uv", ["environment.yml"]),
        ("environment.yml", "conda", []),
        ("pyproject.toml", "pip", []),
    ):
        found = read({})
        assert (found.sources[0], found.installer) == (first, installer)
        assert [note for note in found.notes if "is not used" in note] == [
            f"{name} is not used, since {first} comes first: --from {name} uses it"
            for name in unused
        ]
        (root / first).unlink()


def test_an_environment_yml_comes_before_a_file_that_it_includes(read):
    found = read({**ALL, "environment.yml": f"{CONDA}  - pip:\n    - -r requirements.txt\n"})
    assert (found.installer, found.lines) == ("conda", ["idna"])
    assert read({"environment.yml": "dependencies: [\n"}).installer == "pip"


def test_another_programs_environment_yaml_is_passed_over(read):
    found = read({"environment.yaml": "name: CartPole\n", "pyproject.toml": PYPROJECT})
    assert (found.sources, found.lines) == (["pyproject.toml"], ["tqdm"])


def test_pip_adds_to_what_a_tool_installs(read):
    found = read(ALL, "uv.lock", "requirements.txt")
    assert (found.installer, found.lines) == ("uv", ["idna"])
    with pytest.raises(UsageError, match="--from names two"):
        read({}, "uv.lock", "environment.yml")


def test_a_dependency_group_with_its_includes_and_the_projects_extras(read):
    found = read({"pyproject.toml": PYPROJECT}, groups=["big-train"])
    assert found.lines == ["tqdm", "torch", "triton", "pytest"]
    assert read({"requirements.txt": "idna\n"}, groups=["dev"]).lines == ["idna", "pytest"]


@pytest.mark.parametrize(
    ("table", "options", "said"),
    [
        ("a = []", {"groups": ["b"]}, "has no dependency group 'b'.*it has a"),
        ("a = []", {"extras": ["a"]}, "has no extra 'a'.*use --group a"),
        ("a = [{include-group = 'a'}]", {"groups": ["a"]}, "Cyclic"),
        ("a = [{include-group = 'b'}]", {"groups": ["a"]}, "'b' not found"),
        ("a = [{include-group = 1}]", {"groups": ["a"]}, r"correct \[dependency-groups"),
        ("a = ['two words']", {"groups": ["a"]}, r"correct \[dependency-groups"),
        ("a = 'torch'", {"groups": ["a"]}, r"correct \[dependency-groups"),
        ("a = [1]", {"groups": ["a"]}, r"correct \[dependency-groups"),
        ("a = ['x @ ./x']", {"groups": ["a"]}, "a path on this machine"),
    ],
)
def test_a_bad_dependency_group(read, table, options, said):
    with pytest.raises(UsageError) as raised:
        read({"pyproject.toml": f"[dependency-groups]\n{table}\n"}, **options)
    assert re.search(said, f"{raised.value.message} {raised.value.hint}")


def test_uv_gets_the_files_of_every_local_package_and_installs_none_of_them(read):
    lock = with_package('editable = "../lib"')
    lib = {"../lib/pyproject.toml": "[project]\n", "../lib/src/lib.py": ""}
    found = read({**UV, **lib, "uv.lock": lock, ".python-version": "3.12\n"}, extras=["fast"])
    assert sorted(found.tool["files"]) == [
        "lib/pyproject.toml",
        *("project/.python-version", "project/pyproject.toml", "project/uv.lock"),
    ]
    assert (found.tool["folder"], found.tool["check"]) == ("project", True)
    skipped = ["--no-install-package=demo", "--no-install-package=lib"]
    assert found.tool["arguments"] == ["--extra=fast", *skipped]
    assert found.listed == ["tqdm==4.66.1", "triton, which is not in the lock", "pytest==8.0"]
    assert "lib is the project's own code" in found.notes[-1]


def test_a_lock_that_only_a_build_could_check_is_used_as_it_is(read):
    found = read({**UV, "pyproject.toml": "[project]\nname = 'demo'\ndynamic = ['dependencies']"})
    assert not found.tool["check"]
    assert "run `uv lock --check` yourself" in found.notes[-1]


def test_a_lock_may_need_git(read):
    assert not read(UV).needs_git
    assert read({"uv.lock": with_package('git = "https://git.example.com/lib"')}).needs_git


def test_conda_gets_the_file_without_its_name_and_pip_section(read):
    text = (
        "name: x\nprefix: /home/me/x\nchannels: [conda-forge]\nvariables: {A: 1}\ndependencies:\n"
        "- conda-forge::pytorch\n- sel(linux): gcc\n- pip:\n  - --pre\n  - idna  # why\n"
    )
    found = read({"environment.yaml": text.replace("\n", "\r\n").encode("utf-16")})
    assert yaml.safe_load(found.tool["files"]["environment.yml"]) == {
        "channels": ["conda-forge"],
        "variables": {"A": "1"},
        "dependencies": ["conda-forge::pytorch", {"sel(linux)": "gcc"}, "python"],
    }
    assert found.lines == ["--pre", "idna"]
    assert found.names("pytorch")
    assert "set A under `env`" in found.notes[0]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"uv.lock": LOCK}, "uv.lock has no pyproject.toml beside it"),
        ({**UV, "uv.lock": f"<<<<<<< HEAD\n{LOCK}"}, "uv.lock: .*line 1"),
        ({**UV, "uv.lock": "package = [1]"}, "is not a lock file of uv"),
        ({**UV, "uv.lock": with_package('path = "a.whl"')}, "lib comes from a.whl, a path on"),
        ({"environment.yml": "dependencies: torch"}, "has no list of `dependencies`"),
        ({"environment.yml": f"{CONDA}  - pip: idna"}, "yml:4: `pip` is not a list"),
        ({"environment.yml": f"{CONDA}  - pip:\n    - a\n    - ./b"}, "yml:6: ./b is a path"),
        ({"environment.yml": f"{CONDA}dependencies: []"}, "yml:4: duplicate key"),
    ],
)
def test_a_bad_file_is_named(read, files, said):
    with pytest.raises(UsageError, match=said):
        read(files)
