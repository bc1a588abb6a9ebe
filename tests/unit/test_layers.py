"""Imports point downward only, and a laptop needs no torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["agent", "head_start", "config", "project", "host", "operations", "api", "views", "cli"]


def imports(folder):
    for path in [*folder.rglob("*.py"), *folder.parent.glob(f"{folder.name}.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    above = tuple(f"dflashctl.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    found = set(imports(ROOT / "dflashctl" / layer))
    assert found
    assert {name for name in found if name.startswith((*above, "trainer", "torch"))} == set()


def test_the_agent_needs_only_the_standard_library():
    assert {
        name.split(".")[0] for name in imports(ROOT / "dflashctl/agent")
    } <= sys.stdlib_module_names


def test_the_trainer_stands_alone():
    assert "dflashctl" not in {name.split(".")[0] for name in imports(ROOT / "trainer")}


def test_the_laptops_side_loads_nothing_that_windows_lacks_and_no_paramiko():
    operations = ("launch", "runs", "gpus", "watch", "diagnose", "top", "releases", "pull")
    operations += ("exec", "group.launch", "group.watch", "group.pull")
    modules = ["cli", "api", "views.watch", "views.top_screen", "views.streams"]
    modules += [*(f"operations.{m}" for m in operations)]
    program = f"import sys, {', '.join(f'dflashctl.{m}' for m in modules)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    shared = {"common", "launch", "logs"}
    assert {name.split(".")[2] for name in loaded if name.startswith("dflashctl.agent.")} == shared
    assert "paramiko" not in loaded
