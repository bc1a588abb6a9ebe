"""Unchanged training scripts, with the hook reporting to a plain socket."""

import shutil

import pytest

from tests.frameworks.jobs import COMMANDS, OFFLINE, SCRIPTS

EVERY_STEP = list(range(1, 13))
# The counter that knows the step, its total, the steps that have a loss, and the other metrics.
EXPECTED = {
    "silent": ("optimizer", None, [], set()),
    "torchrun": ("logger", None, EVERY_STEP, {"Loss/train", "Loss/val"}),
    "accelerate": ("logger", None, EVERY_STEP, {"train_loss", "val_loss"}),
    "hf-trainer": ("framework", 12, EVERY_STEP[1::2], {"loss", "grad_norm", "eval_loss"}),
    "lightning": ("framework", 12, EVERY_STEP, {"train_loss", "val_loss"}),
    "keras": ("framework", 12, EVERY_STEP, {"loss", "mae", "val_loss", "val_mae", "eval_loss"}),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_script_reports_its_steps_and_trains_to_the_same_bits(receiver, tmp_path, name):
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    env, digests = {**OFFLINE, "HOME": str(tmp_path)}, []
    for hooked in (False, True):
        receiver.run(*COMMANDS[name].split(), "healthy", env=env, hooked=hooked)
        digests.append((tmp_path / "digest").read_text())
        (tmp_path / "digest").unlink()
    assert digests[0] == digests[1]

    counter, total, loss_steps, names = EXPECTED[name]
    assert receiver.last_step(counter) == (12, total)
    assert receiver.last_step("optimizer") == (None if name == "keras" else (12, None))
    assert [step for step, _ in receiver.losses()] == loss_steps
    logged = {name for fact in receiver.facts("metrics") for name in fact["values"]}
    assert logged >= names
    assert not any(name.startswith(("train/", "eval/", "hp_")) for name in logged)
    assert len(receiver.facts("done")) == (counter == "framework")
    assert receiver.facts("life")
    assert receiver.facts("exception") == []
    assert "importing" in [fact["name"] for fact in receiver.facts("activity")]
    ranks = {(hello["rank"], hello["nested"]) for hello in receiver.facts("hello")}
    assert ranks == {(None, False)} | ({(0, True), (1, True)} if name == "torchrun" else set())
