"""Each part of the trainer imports only those before it, and the command line needs no torch."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.trainer import tiny
from trainer.cli import COMMANDS
from trainer.moved import MOVED

TRAINER = tiny.ROOT / "trainer"
LAYERS = [
    *("moved", "fx_patch", "utils", "config", "devices", "data"),
    *("attention", "rope", "model", "lm_head", "loss", "optimizer", "tuned"),
    *("distributed", "target", "checkpoint", "training", "commands", "cli"),
]


def imports(path):
    """The dotted names that a file, or the files of a folder, import."""
    for file in [*path.rglob("*.py"), *path.parent.glob(f"{path.stem}.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_used(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("trainer.")}


def test_every_part_has_a_layer():
    parts = {path.relative_to(TRAINER).parts[0] for path in TRAINER.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_after_it(layer):
    assert parts_used(TRAINER / layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_a_folders_init_imports_nothing():
    busy = [path.parent.name for path in TRAINER.glob("*/__init__.py") if list(imports(path))]
    assert busy == ["fx_patch"]


def test_each_command_has_one_module_and_imports_no_other_command():
    modules = {path.stem for path in TRAINER.glob("commands/[!_]*.py")}
    assert modules == {{"eval": "evaluate"}.get(verb, verb) for verb in COMMANDS}
    assert "commands" not in parts_used(TRAINER / "commands")


@pytest.mark.parametrize("verb", COMMANDS)
def test_help_and_usage_errors_load_no_torch(verb):
    program = (
        "import contextlib, sys\nfrom trainer.cli import main\n"
        f"with contextlib.suppress(SystemExit): main([{verb!r}, '--help'])\n"
        f"assert main([{verb!r}]) == 2\n"
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tiny.ROOT, text=True)
    loaded = set(printed.splitlines()[-1].split())
    assert "trainer.cli" in loaded
    assert not {"torch", "transformers", "numpy"} & loaded


def test_the_benchmarks_use_no_moved_module():
    assert not parts_used(tiny.ROOT / "benchmarks") & set(MOVED[""])


def test_a_projects_gitignore_hides_no_folder_of_the_trainer(tmp_path):
    """Python's usual .gitignore has target/, and a training project's has data/ and more."""
    shutil.copytree(TRAINER, tmp_path / "trainer")
    (tmp_path / ".gitignore").write_text("target/\ndata/\ncheckpoint*\nconfig/\n")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    command = ["git", "ls-files", "--others", "--ignored", "--exclude-standard", "*.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == ""
