"""What a deploy refuses, what it warns of, and what it leaves in peace."""

import codecs
import importlib.util
import sys
import sysconfig
from pathlib import Path

import pytest

import dflashctl
from dflashctl.project.checks.faults import FaultsFound
from dflashctl.project.checks.python import check_python, inspect_python

TOKEN = "hf_" + "aB3" * 11 + "c"
KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAABG5vbmU\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def check(files, settings="", strict=False):
        root = tmp_path / "project"
        for name, text in {"hosts.yaml": f"{settings}\nhosts: {{here: }}", **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        try:
            return dflashctl.connect("here", root / "hosts.yaml").check(strict=strict)["warnings"]
        except FaultsFound as refusal:
            return [{**fault, "severity": "refused"} for fault in refusal.faults]

    return check


def brief(found):
    return [(one["severity"], one["id"], one["line"]) for one in found]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.py", "import os\ndef f():\n    return modle(os)\n", ("warning", "undefined-name", 3)),
        ("a.py", "class A:\n  x = 1\n  def f(self): x\n", ("warning", "undefined-name", 3)),
        ("a.sh", "echo hi\nif true; then\n  echo\ndone\n", ("refused", "shell-syntax", 4)),
        ("a.sh", "if true; then\n  echo\nexit 0\n", ("refused", "shell-syntax", 4)),
        ("start", "#!/usr/bin/env bash\necho 'open\n", ("refused", "shell-syntax", 2)),
        ("a.SH", "#!/bin/bash\r\necho hi\r\n", ("refused", "crlf", 1)),
        ("a.sh", "echo hi\n".encode("utf-16"), ("refused", "shell-syntax", 1)),
        ("a.sh", "cat <<E\nline\r\nE\n", ("warning", "crlf", 2)),
        ("a.sh", "tail -n+3 $0\nexit\n)payload(\n", ("warning", "shell-syntax", 3)),
        ("a.sh", codecs.BOM_UTF8 + b"#!/bin/sh\necho\n", ("warning", "shell-syntax", 1)),
        ("a.yaml", "a: 1\n b: [\n", ("warning", "yaml", 2)),
        ("a.json", '{\n"a": 1,,\n}', ("warning", "json", 2)),
        ("a.py", f"x = 1\ntoken = '{TOKEN}'\n", ("warning", "secret", 2)),
        ("deploy_key", KEY, ("warning", "secret", 1)),
        (".netrc", "machine example.com", ("warning", "secret", 1)),
        ("model.safetensors", bytes(200_000), ("warning", "weights", 1)),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_each_fault(check, name, text, expected):
    assert brief(check({name: text})) == [expected]
    assert check({name: text}, f"unchecked: '{name}'") == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "from os import *\nprint(sep)\n"),
        ("a.py", "try:\n    unicode\nexcept NameError:\n    pass\n"),
        ("a.py", "def f():\n    global x\n    x = 1\ndef g():\n    return x, __file__\n"),
        ("a.py", "globals()['x'] = 1\nprint(x)\n"),
        ("a.py", "display(1)  # noqa: F821\n"),
        ("a.sh", "shopt -s extglob\nls !(a|b)\n"),
        ("a.sh", "#!/bin/zsh\nfor x (a b) echo $x\n"),
        ("a.yaml", "a: !!python/name:os.sep\n---\nb: ${oc.env:HOME}\n"),
        ("a.yaml", "a: 1\r\n".encode("utf-16")),
        ("a.yaml", "{{- if .Values.on }}\na: 1\n{{- end }}\n"),
        ("a.json", codecs.BOM_UTF8 + b'{"a": NaN}\r\n'),
        ("a.json", '{"a": 1}\n{"a": 2}\n'),
        ("a.json", '{\n  // a comment\n  "a": 1\n}'),
        ("a.md", "export HF_TOKEN=hf_" + "x" * 34),
    ],
)
def test_what_works_is_left_in_peace(check, name, text):
    assert check({name: text}) == []


def test_a_secret_is_never_quoted(check):
    found = check({"a.py": f"login(token='{TOKEN}')"})
    assert len(found) == 2
    assert TOKEN not in str(found)


def test_the_recipe_that_the_command_names_must_parse(check):
    found = check({"run.yaml": "a: [1"}, "command: python train.py --config=./run.yaml")
    assert [(one["severity"], one["id"]) for one in found] == [("refused", "yaml")]


def test_weights_that_are_named_are_meant(check):
    assert check({"model.pt": bytes(200_000)}, "files: model.pt") == []


def test_strict_refuses_a_warning(check):
    assert brief(check({"a.py": "x"}, strict=True)) == [("refused", "undefined-name", 1)]


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("import utils", "utils.py"),
        ("def f():\n    from lib.extra import g", "lib/extra.py"),
        ("from lib import extra", "lib/extra.py"),
        ("from . import sibling", "app/sibling.py"),
        ("import sibling", "app/sibling.py"),
        ("from lib import a_function\nimport data, torch, json", None),
        ("try:\n    import utils\nexcept ImportError:\n    pass", None),
        ("import typing\nif typing.TYPE_CHECKING:\n    import utils", None),
    ],
)
def test_an_import_of_a_module_that_the_release_leaves_out(check, source, missing):
    others = ["utils.py", "json.py", "lib/__init__.py", "lib/extra.py", "app/sibling.py", "data/a"]
    files = {"app/main.py": source, **dict.fromkeys(others, "")}
    found = check(files, "files: [app/main.py, lib/__init__.py]")
    assert [one["message"].split()[2].rstrip(",") for one in found] == [missing] * bool(missing)
    assert check(files, "files: [app, lib, utils.py]") == []


def test_a_sample_of_real_code_is_not_refused(need):
    """`python -m benchmarks.checks` reads all of torch and transformers."""
    spec = importlib.util.find_spec("torch")
    need(not spec and "it needs torch")
    paths = [*Path(spec.origin).parent.glob("optim/*.py")]
    paths += Path(sysconfig.get_path("stdlib")).glob("asyncio/*.py")
    assert len(paths) > 30
    for path in paths:
        assert check_python(path.name, path.read_bytes()) is None
        assert inspect_python(path.name, path.read_bytes())[0] == []


@pytest.mark.parametrize(
    ("since", "text"),
    [
        (11, "try: pass\nexcept* OSError: pass\n"),
        (12, "def first[T](items: list[T]) -> T: ...\n"),
        (12, "type Pair = tuple[int, int]\n"),
        (12, 'd = {}\nprint(f"{d["key"]}")\n'),
        (14, 'print(t"{1}")\n'),
    ],
)
def test_syntax_of_a_newer_python_is_only_a_warning_unless_it_is_broken_too(check, since, text):
    expected = [("warning", "newer-syntax")] * (sys.version_info < (3, since))
    assert [found[:2] for found in brief(check({"a.py": text}))] == expected
    assert [found[:2] for found in brief(check({"a.py": text + "if\n"}))] == [("refused", "syntax")]


@pytest.mark.parametrize(
    "text",
    [
        *('print(f"{1")', 'print(f"{}")', "def f[T(): pass", "except OSError: pass"),
        *('return f"{1}"', 'f(a=f"{1}", 2)', 'f"{1}" = 2', "def f(a=1, b, *c): pass", 'print f"x"'),
    ],
)
def test_a_mistake_that_looks_like_newer_syntax_is_refused(check, text):
    assert brief(check({"a.py": text})) == [("refused", "syntax", 1)]


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + b"x = 1\r\n\r\n",
        b"# coding: latin-1\nx = '\xe9'\n",
        b"x = '\\d'\n",
        b"",
    ],
)
def test_sources_that_python_runs_pass(source):
    assert check_python("a.py", source) is None


@pytest.mark.parametrize(
    ("source", "line", "said"),
    [
        (b"if x:\r\npass\r\n", 2, "indented block"),
        ("x = 1".encode("utf-16"), 1, "UTF-16"),
        (b"x = 1\n\0", 2, "NUL"),
        (b"x = 1\ny = '\xe9'\n", 2, "utf-8"),
        (b"x = 1\n<<<<<<< HEAD\n", 2, "invalid syntax"),
    ],
)
def test_faults_name_their_line(source, line, said):
    fault = check_python("a.py", source)
    assert fault["line"] == line
    assert said.lower() in fault["message"].lower()
