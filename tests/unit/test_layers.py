"""Imports point downward only, no folder is crowded, and each command loads only what it may."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from dflashctl.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "dflashctl"
# In each folder, an entry may import only the entries before it.
LAYERS = {
    "dflashctl": "agent head_start config project host operations api views cli",
    "dflashctl.agent": "common hook system logs doctor store health supervisor launch resume "
    "handlers server bootstrap daemon",
    "dflashctl.host": "payload redaction transport ssh proxmox.pct machine watchdog shell "
    "proxmox.node proxmox.ownership connection",
}
# What of the agent the laptop may load, since it works on macOS and Windows too.
PORTABLE = ("common", "logs", "bootstrap", "health.startup", "launch.import_probe")
NAMES = [name for names in COMMANDS.values() for name in names]


def imports(folder):
    """The absolute name of everything that a folder or a module imports, at any depth."""
    for path in [*folder.rglob("*.py"), *folder.parent.glob(f"{folder.name}.py")]:
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{module}.{alias.name}" for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def reachable(module, seen):
    """Every module of ours that running this one can load, lazy imports included."""
    file = ROOT / module.replace(".", "/")
    if module not in seen and file.with_suffix(".py").is_file():
        seen.add(module)
        for name in imports(file):
            reachable(name, seen)
            reachable(name.rpartition(".")[0], seen)
    return seen


@pytest.mark.parametrize("package", LAYERS)
def test_a_layer_imports_none_above_it(package):
    folder, layers = ROOT / package.replace(".", "/"), LAYERS[package].split()
    entries = {p.stem for p in folder.iterdir() if p.suffix == ".py" or any(p.glob("*.py"))}
    assert entries - {"__init__", "__main__"} == {layer.split(".")[0] for layer in layers}
    for number, layer in enumerate(layers, 1):
        above = [f"{package}.{name}" for name in layers[number:]]
        found = imports(folder / layer.replace(".", "/"))
        assert {name for name in found if within(name, *above)} == set(), layer


def test_no_handler_imports_another():
    handlers = PACKAGE / "agent/handlers"
    assert {n for n in imports(handlers) if within(n, "dflashctl.agent.handlers")} == set()


def test_the_agent_needs_only_the_standard_library():
    found = {name for name in imports(PACKAGE / "agent") if not within(name, "dflashctl.agent")}
    assert {name.split(".")[0] for name in found} <= sys.stdlib_module_names
    # On the host it has another name, so it must import itself by relative names.
    sources = (path.read_text() for path in PACKAGE.glob("agent/**/*.py"))
    assert not any("from dflashctl" in source for source in sources)


def test_the_cli_and_the_trainer_never_import_each_other():
    assert not any(within(name, "trainer", "torch") for name in imports(PACKAGE))
    assert not any(within(name, "dflashctl") for name in imports(ROOT / "trainer"))


def test_no_folder_is_crowded():
    by_command = ("cli", "handlers", "operations", "views")  # one file for each command
    folders = [f.parent for f in PACKAGE.rglob("__init__.py") if f.parent.name not in by_command]
    assert [folder for folder in folders if len([*folder.glob("*.py")]) > 20] == []


@pytest.mark.parametrize("command", NAMES)
def test_a_command_can_reach_nothing_that_windows_lacks(command):
    modules = reachable(f"dflashctl.cli.{command}", set())
    assert "dflashctl.api" in modules
    portable = [f"dflashctl.agent.{name}" for name in PORTABLE]
    assert {
        m for m in modules if within(m, "dflashctl.agent") and not within(m, *portable)
    } == set()


def loaded(statement):
    program = f"import sys; {statement}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def test_help_loads_no_operation_and_the_api_no_paramiko():
    for_help = loaded("from dflashctl.cli.app import build_app; build_app()")
    assert {f"dflashctl.cli.{name}" for name in NAMES} <= set(for_help)
    assert not any(within(name, "dflashctl.operations", "dflashctl.config") for name in for_help)
    assert "paramiko" not in loaded("import dflashctl.api")


def test_a_parser_of_files_is_loaded_only_to_read_one():
    modules = "dflashctl.operations.doctor.checklist, dflashctl.operations.init"
    assert "pip_requirements_parser" not in loaded(f"import {modules}")
    assert "charset_normalizer" not in loaded("import dflashctl.operations.diagnose")
