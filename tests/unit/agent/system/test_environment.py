import os

import pytest

from dflashctl.agent.system.environment import job_environment, with_src_layout

PLACE = {"in_container": False, "workspace": "w", "project_root": None}
UTF8 = {"LANG": "C.UTF-8"}


@pytest.mark.parametrize(
    ("inherited", "chosen", "expected"),
    [
        ({}, {}, UTF8),
        ({"LC_CTYPE": "C.UTF-8"}, {}, UTF8),
        ({"LANG": "xx_XX.UTF-8", "LC_TIME": "yy_YY", "LC_CTYPE": "UTF-8"}, {}, UTF8),
        ({"LANG": "C", "LC_ALL": "xx_XX.UTF-8"}, {}, UTF8),
        ({"LANG": "POSIX", "LC_PAPER": "xx_XX"}, {}, {"LANG": "POSIX", "LC_PAPER": "C.UTF-8"}),
        ({"LC_ALL": "C", "LC_TERMINAL": "x"}, {}, UTF8 | {"LC_ALL": "C", "LC_TERMINAL": "x"}),
        ({"LC_ALL": "C.UTF-8"}, {"LANG": "xx_XX"}, {"LANG": "xx_XX"}),
        ({"LC_ALL": "C.UTF-8"}, {"LC_TIME": "xx_XX"}, UTF8 | {"LC_TIME": "xx_XX"}),
        ({}, {"LC_ALL": "xx_XX"}, UTF8 | {"LC_ALL": "xx_XX"}),
    ],
)
def test_the_locale_exists_or_is_the_users_choice(monkeypatch, inherited, chosen, expected):
    monkeypatch.setattr(os, "environ", {"HOME": "/", **inherited})
    env = job_environment({"env": chosen}, None, PLACE)
    assert {name: env[name] for name in env if name.startswith(("LANG", "LC_"))} == expected


@pytest.mark.parametrize(
    ("files", "pyproject", "is_src_layout"),
    [
        ("src/demo/__init__.py src/demo.egg-info/PKG-INFO", "[project]", True),
        ("src/demo/no_init.py", None, True),
        ("src/a/__init__.py src/b.py", "[build-system]", True),
        ("src/a/__init__.py src/b.py", "[tool.setuptools.packages.find]", True),
        ("src/a/__init__.py src/b.py", "[tool.uv]\npackage = true", True),
        ("src/a/__init__.py src/b.py setup.py", None, True),
        ("src/datasets/__init__.py src/models/__init__.py", "[project]\n[tool.ruff]", False),
        ("src/datasets.py src/models/__init__.py", None, False),
        ("src/datasets.py", None, False),
        ("src/__init__.py src/datasets/__init__.py", "[build-system]", False),
        ("src demo/__init__.py", "[build-system]", False),
    ],
)
def test_only_a_src_layout_goes_on_the_path(tmp_path, files, pyproject, is_src_layout):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    if pyproject:
        (tmp_path / "pyproject.toml").write_text(pyproject)
    path = with_src_layout({"PYTHONPATH": "/mine"}, tmp_path)["PYTHONPATH"]
    assert path == (f"{tmp_path}/src:/mine" if is_src_layout else "/mine")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("train.py", "import datasets\nfrom src.datasets import load"),
        ("scripts/train.py", "def main():\n    import src.datasets"),
        ("src/train.py", "from .datasets import load"),
        ("setup.py", "setup(ext_modules=[CUDAExtension('demo._C', sources)])"),
        ("pyproject.toml", "[build-system]\nrequires = ['maturin']"),
    ],
)
def test_src_hides_no_library_and_no_compiled_copy_of_the_project(tmp_path, file, text):
    (tmp_path / "src/datasets").mkdir(parents=True)
    (tmp_path / "src/datasets/__init__.py").write_text("from .load import load")
    (tmp_path / "pyproject.toml").write_text("[build-system]")
    assert with_src_layout({}, tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    assert not with_src_layout({}, tmp_path)
