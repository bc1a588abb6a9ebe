import codecs
import re
import sys
from pathlib import Path

import pytest

from dflashctl import connect
from dflashctl.agent.common.errors import UsageError
from dflashctl.config.load import load_hosts
from dflashctl.config.settings import Settings
from dflashctl.config.values import Destination, parse_duration
from dflashctl.config.variables import expand, secrets_in

ROOT = Path(__file__).parents[3]
SAMPLE = """\
default: lab
command: python train.py
stop_timeout: 2m
env: {A: top, B: top}
exclude: [top]

hosts:
  here:
  lab:
    ssh: root@pve.example.com:2222
    container: "200"
    exclude: own
    env:
      B: no
      C: 010
      D: 1e-4
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("DFLASHCTL_HOST", "DFLASHCTL_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def load(text, host=None):
        (tmp_path / "hosts.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return connect(host).config

    return load


def test_env_merges_the_rest_replaces_and_values_stay_text(load):
    settings = load(SAMPLE).settings
    assert settings.env == {"A": "top", "B": "no", "C": "010", "D": "1e-4"}
    assert (settings.exclude, settings.container, settings.stop_timeout) == (["own"], 200, 120)


def test_defaults_follow_the_kind_of_host(load, tmp_path):
    text = "hosts: {a: {}, b: {ssh: pve}, c: {ssh: pve, container: 200}, d: {container: 200}}"
    assert [(load(text, name).workspace, load(text, name).python) for name in "abcd"] == [
        (".dflashctl", sys.executable),
        (f"~/dflashctl/{tmp_path.name}", "python3"),
        ("/workspace", "python3"),
        ("/workspace", "python3"),
    ]


def test_which_host_is_meant(load, monkeypatch):
    assert load("hosts: {only: {}}").name == "only"
    with pytest.raises(UsageError, match="several hosts: a, b"):
        load("hosts: {a: {}, b: {}}")
    assert load(SAMPLE).name == "lab"
    monkeypatch.setenv("DFLASHCTL_HOST", "here")
    assert load(SAMPLE).name == "here"
    assert load(SAMPLE, "lab").name == "lab"


def test_which_file_is_meant(load, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"there is no hosts\.yaml"):
        connect()
    load(SAMPLE)
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    assert connect().config.root == tmp_path
    for name in ("flag", "variable"):
        Path(f"{name}.yaml").write_text(f"hosts: {{{name}: {{}}}}")
    monkeypatch.setenv("DFLASHCTL_CONFIG", "variable.yaml")
    assert (connect().config.name, connect().config.root) == ("variable", tmp_path / "deep")
    assert connect(config="flag.yaml").config.name == "flag"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        ("\n\n" + SAMPLE.replace("\n", "  \n\n").replace("2m", "2M")).encode(),
    ],
)
def test_a_file_as_people_save_it(load, saved):
    assert load(saved) == load(SAMPLE)


def test_anchors_and_merges(load):
    text = "hosts:\n  a: &a {ssh: pve, container: 200}\n  b: {<<: *a, container: 201}"
    assert load(text, "b").place == "container 201 on pve"


BOMB = "a: &0 [x, x]\n" + "".join(f"k{n}: &{n + 1} [{f'*{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "hosts:\n  a:\n    contianer: 200",
            ":3: unknown key 'contianer'; the nearest is 'container'",
        ),
        ("Hosts:\n  a: {}", ":1: unknown key 'Hosts'; the nearest is 'hosts'"),
        (
            "stall_after: 24001h\nhosts: {a: {}}",
            ":1: stall_after: '24001h' is over the limit of 1,0",
        ),
        ("hosts:\n  a: {}\n  a: {}", ":3: duplicate key 'a'"),
        ("hosts:\n  a:\n\tssh: x", ":3: found character '\\t'"),
        ("hosts:\n  a:\n    container: 7", ":3: container: Input should be greater than or equal"),
        ("hosts:\n  a:\n    ssh: -oProxyCommand=x", ":3: ssh: '-oProxyCommand=x' is not"),
        ("session: a.b\nhosts: {a: {}}", ":1: session: 'a.b' cannot name a tmux session"),
        ("env:\n  A: ${B-x}\nhosts: {a: {}}", ":2: env: write ${NAME} or"),
        ("links: {../up: /x}\nhosts: {a: {}}", "not a name inside the tag's folder"),
        ("hosts: {a: {ssh: x, password: '${P}', transport: OpenSSH}}", "cannot be given"),
        ("links: {a: /x, a/b: /y}\nhosts: {a: {}}", "a/b is inside the link a"),
        ("clear: [$HOME/.triton]\nhosts: {a: {}}", "no variables or globs"),
        ("default: b\nhosts: {a: {}}", ":1: there is no host 'b'"),
        ("hosts: [a]", ":1: expected `key: value` lines"),
        ("hosts: {a: {workspace: .}}", "the workspace is the project root"),
        ("", "`hosts` names no host"),
        (b"hosts: {}\n# caf\xe9", ":2: this is not UTF-8"),
        pytest.param(BOMB, "expands to over", id="aliases"),
        pytest.param("a: &a [*a]", "expands to over", id="cycle"),
        pytest.param("[" * 5000, "nested too deeply", id="depth"),
        pytest.param("#" * 1_000_001, "is over 1,000,000 bytes", id="size"),
    ],
)
def test_a_wrong_file_names_its_line_and_cause(load, text, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        load(text)


def test_a_literal_password_is_refused_and_not_repeated(load):
    with pytest.raises(UsageError, match="keep it out of this file") as raised:
        load("hosts: {a: {ssh: pve, password: hunter2}}")
    assert "hunter2" not in raised.value.message


def test_variables(monkeypatch):
    monkeypatch.setenv("SET", "${EMPTY}")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    text = "${SET} [${EMPTY}] ${EMPTY:-a} ${UNSET:-b} $${SET} $SET"
    assert expand(text, "x") == "${EMPTY} [] a b ${SET} $SET"
    assert secrets_in([text]) == ["${EMPTY}"]


def test_small_values():
    assert list(map(parse_duration, ["90", "90s", "1.5m", "2h"])) == [90, 90, 90, 7200]
    assert Destination.parse("me@[::1]:2222") == ("me", "::1", 2222)
    assert Destination.parse("pve") == (None, "pve", None)


def test_the_shipped_file_and_its_commented_host(load):
    shipped = (ROOT / "hosts.yaml").read_text()
    assert load(shipped).is_local
    uncommented = re.sub(r"(?m)^  # (?=lab:|  )", "  ", shipped)
    assert load(uncommented, "lab").place == "container 200 on root@pve.example.com"


def test_the_docs_name_every_setting_and_their_example_loads(load):
    page = (ROOT / "docs/hosts.md").read_text()
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", page)) >= set(Settings.model_fields)
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert load(example, "lab").settings.copy_to == "/root"


GROUPS = "hosts: {a: {ssh: a.example.com}, b: {ssh: b.example.com}, twin: {ssh: a.example.com}}\n"


def test_a_group_stands_where_a_host_does(load):
    assert load(f"{GROUPS}default: pair\ngroups: {{pair: [b, a]}}").group == "pair"
    assert [host.name for host in load_hosts(names=["pair", "a"])] == ["b", "a"]


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        ("{pair: [a, c]}", "hosts.yaml:2: the group 'pair' names no host 'c'"),
        ("{pair: a}", "is not a list"),
        ("{pair: []}", "is not a list"),
        ("{a: [b]}", "has the name of a host"),
        ("{pair: [a, a]}", "one workspace twice"),
        ("{pair: [a, twin]}", "one workspace twice"),
    ],
)
def test_a_wrong_group(load, groups, said):
    with pytest.raises(UsageError, match=said):
        load(f"{GROUPS}groups: {groups}", "a")
