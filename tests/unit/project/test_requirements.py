import sys
from pathlib import Path

import pytest

from dflashctl.agent.common.errors import UsageError
from dflashctl.project.declared import read_requirements
from tests.unit.test_layers import imports

ROOT = Path(__file__).parents[3]
TEXT = "# caf\xe9\n--pre\ntorch>=2.11  # why\n\nidna==3.7 \\\n  --hash=sha256:ab\n"
PYPROJECT = """
[project]
name = "My_Project"
dependencies = ["numpy"]
[project.optional-dependencies]
train = ["torch", "my-project[all]"]
Fast_Path = ["triton; os_name == 'posix'"]
all = ["my.project[train]", "my-project[fast-path]; python_version > '3'"]
"""


@pytest.fixture
def read(tmp_path):
    def read(files, *extras):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_requirements(tmp_path, extras=extras)

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
def test_a_file_as_people_save_it(read, encoding, end):
    found = read({"requirements.txt": TEXT.replace("\n", end).encode(encoding)})
    assert found.lines == ["--pre", "torch>=2.11", "idna==3.7   --hash=sha256:ab"]
    assert read(
        {"requirements.txt": "-e .", "pyproject.toml": PYPROJECT.encode(encoding)}
    ).lines == ["numpy"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a==1\t--hash=sha256:ab", ["a==1 --hash=sha256:ab"]),
        ("a==1 \\ # why\n--hash=sha256:ab", ["a==1 --hash=sha256:ab"]),
        ("\ufeffa\xa0==\xa01\n\ufeffb # c\x85 d\x1a", ["a == 1", "b"]),
        ("-r=my file.txt", ["included"]),
        ("-r = my file.txt", ["included"]),
        ("-r Ann's  list.txt", ["hers"]),
        ("a  # see C:\\\nb # or D:\\ \nc", ["a", "b", "c"]),
        ("-e=.", ["numpy"]),
        ("-f=https://example.com\na", ["-f=https://example.com", "a"]),
        ("-i https://example.com -f wheels\na", ["-i https://example.com -f wheels", "a"]),
        ("-e git+https://u:p'@example.com/a", ["git+https://u:p'@example.com/a"]),
        ("-e /opt/a --config-settings x=y", ["/opt/a --config-settings x=y"]),
        ("-e /opt/a ; os_name == 'posix'", ["/opt/a ; os_name == 'posix'"]),
        ("-e . [train] --config-settings editable_mode=compat", ["numpy", "torch"]),
        ("a --config-settings x=y", ["a --config-settings x=y"]),
    ],
)
def test_lines_as_people_type_them(read, text, expected):
    files = {"requirements.txt": text, "my file.txt": "included", "pyproject.toml": PYPROJECT}
    assert read(files | {"Ann's  list.txt": "hers"}).lines[: len(expected)] == expected


def test_a_pyproject_is_read_as_it_is(read):
    assert read({"pyproject.toml": PYPROJECT + "[tool.a]\nregex = '\\ #'"}).lines == ["numpy"]


def test_includes_start_at_the_file_that_names_them(read):
    found = read(
        {
            "requirements.txt": "-rsub/a.txt\n--requirement=sub\\b.txt\n--constraint 'my pins.txt'",
            "sub/a.txt": "-r b.txt\nalpha\n",
            "sub/b.txt": "beta\n",
            "my pins.txt": "beta<2\n",
        }
    )
    assert (found.lines, found.constraints) == (["beta", "alpha"], ["beta<2"])


def test_what_the_host_can_reach_is_left_to_pip(read):
    lines = [
        "a @ https://${TOKEN}@files.example.com/a.whl#sha256=00",
        "https://files.example.com/b.whl",
        "/opt/wheels/c.whl",
        "-f /opt/wheels",
        "-r https://files.example.com/more.txt",
        "d[x] >= 1 ; platform_release != 'a/b'",
        "e==${E_VERSION}",
    ]
    git = "git+https://git.example.com/f#egg=f"
    assert read({"requirements.txt": "\n".join([*lines, f"-e {git}"])}).lines == [*lines, git]


def test_extras_that_name_each_other(read):
    assert read({"pyproject.toml": PYPROJECT}, "train").lines == [
        "numpy",
        "torch",
        'triton ; (python_version > "3") and (os_name == "posix")',
    ]
    assert read({"requirements.txt": "idna"}).lines == ["idna"]
    assert read({}, "fast_path").lines == ["idna", "numpy", "triton; os_name == 'posix'"]


def test_nothing_to_install(read):
    assert read({}).sources == []
    assert "export them" in read({"pyproject.toml": "[tool.poetry]\nname = 'p'"}).notes[0]
    assert read({"requirements.txt": "--pre\n# nothing\n"}).lines == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "a\n-r requirements.txt", "includes itself"),
        ("requirements.txt", "a\n-r gone.txt", "requirements.txt:2: there is no file gone.txt"),
        ("requirements.txt", "a\n-r", "requirements.txt:2: there is no file"),
        ("requirements.txt", "torch=2.11", "requirements.txt:1: 'torch=2.11' is not a requirement"),
        ("requirements.txt", "-e lib", "lib is a path on this machine"),
        ("requirements.txt", "wheels/a.whl", "is a path on this machine"),
        ("requirements.txt", "a-1-py3-none-any.whl", "is a path on this machine"),
        ("requirements.txt", "--find-links wheels", "is a path on this machine"),
        ("requirements.txt", b"torch\0\0\1", "is not text"),
        ("pyproject.toml", "[project\n", "pyproject.toml: Expected"),
        ("pyproject.toml", "[project]\ndependencies = 'a'", "is not a list of strings"),
        ("pyproject.toml", "[project]\ndependencies = ['a @ {root:uri}/a']", "is a path on this"),
        ("pyproject.toml", "[project]\nname = 'p'\ndependencies = ['p[x]']", "has no extra 'x'"),
    ],
)
def test_a_wrong_file_is_named(read, name, text, message):
    with pytest.raises(UsageError) as raised:
        read({name: text})
    assert message in raised.value.message


def test_the_trainers_requirements_are_those_of_its_extra_and_its_imports():
    shipped = read_requirements(ROOT, [ROOT / "dflashctl/project/trainer-requirements.txt"])
    plain = set(read_requirements(ROOT).lines)
    with_extra = set(read_requirements(ROOT, extras=["train"]).lines)
    assert with_extra - plain < set(shipped.lines) < with_extra
    imported = {name.split(".")[0] for name in imports(ROOT / "trainer")}
    optional, with_transformers = {"datasets", "openai", "wandb"}, {"huggingface_hub", "tokenizers"}
    needed = imported - sys.stdlib_module_names - {"trainer"} - optional - with_transformers
    assert {name for name in needed if not shipped.names(name.replace("yaml", "pyyaml"))} == set()
