"""A small project, with git and without it."""

import subprocess

import pytest

FILES = {
    ".gitignore": "*.log\r\n/data/\r\n!keep.log\r\n",
    ".env": "",
    ".env.example": "",
    "train.py": "",
    "run.log": "",
    "keep.log": "",
    "data/rows.jsonl": "",
    "pkg/.gitignore": "local.py\n",
    "pkg/model.py": "",
    "pkg/local.py": "",
    "pkg/__pycache__/model.pyc": "",
    "env/pyvenv.cfg": "",
    "env/lib/site.py": "",
    "ws/.dflashctl/workspace.json": "",
    "ws/train_tl.txt": "",
}


@pytest.fixture(params=["git", "no git"])
def root(request, tmp_path, monkeypatch):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    if request.param == "git":
        subprocess.run(["git", "init", "-q", root], check=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return root
