import shlex
import subprocess
import sys

import pytest

from tests.trainer import tiny
from trainer.cli import main


def test_a_flag_overrides_the_recipe(job, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text("".join(f"{key}: {value}\n" for key, value in job.settings.items()))
    assert main(["train", "--config", str(recipe), "--steps", "1"]) == 0
    assert job.column("lr") == [3e-3]


def test_an_empty_recipe_name_means_no_recipe(job):
    """A script passes `--config "$RECIPE"` whether or not it has one."""
    assert job.run(config="", steps=1) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data d --output o", "no target is set"),
        ("--config /no/such.yaml", "cannot read /no/such.yaml: No such file"),
        ("--target t --data d --output o --drafter-devices gpu0", "--drafter-devices must be"),
    ],
)
def test_wrong_usage_exits_2(capsys, arguments, message):
    assert main(["train", *arguments.split()]) == 2
    assert capsys.readouterr().err.startswith(f"error: {message}")


def without_packages(*arguments):
    command = [sys.executable, "-S", "-E", "-m", "trainer", *arguments]
    return subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)


def test_help_needs_no_package():
    done = without_packages("train", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "--drafter-devices LIST" in done.stdout


def test_missing_packages_are_named_with_the_command():
    done = without_packages("train", "--config", "examples/smollm2.yaml")
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        "error: the trainer needs torch, transformers, safetensors, numpy, pyyaml, "
        f"which {sys.executable} does not have",
        f"  install with: {shlex.quote(sys.executable)} -m pip install "
        "torch transformers safetensors numpy pyyaml",
    ]


def test_epochs_on_the_command_line_beat_a_recipes_steps(job, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text(f"steps: {job.settings.pop('steps')}\n")
    assert job.run(config=recipe, epochs=0.01) == 0
    assert job.column("step") == [1]
