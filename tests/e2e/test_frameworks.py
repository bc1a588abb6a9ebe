"""Unchanged scripts on each framework get the right verdict: healthy, hung, crashed or diverged."""

import shutil
import sys
import time

import pytest

from tests.frameworks.jobs import COMMANDS, OFFLINE, SCRIPTS
from tests.rig.waiting import wait_for

# The names of the training loss and of an evaluation's.
LOSSES = {
    "torchrun": ("Loss/train", "Loss/val"),
    "accelerate": ("train_loss", "val_loss"),
    "hf-trainer": ("loss", "eval_loss"),
    "lightning": ("train_loss", "val_loss"),
    "keras": ("loss", "val_loss"),
}
KNOW_THEIR_TOTAL = ("hf-trainer", "lightning", "keras")
HOW_TO_SAVE = {
    "hf-trainer": "enable_jit_checkpoint=True",
    "lightning": "save_on_exception=True",
    "keras": "BackupAndRestore",
}


def launch(lab, name, mode, **settings):
    shutil.copytree(SCRIPTS, lab.project, dirs_exist_ok=True)
    command = f"python {COMMANDS[name]}"
    lab.configure(command=command, python=sys.executable, env=OFFLINE, **settings)
    lab.launch(mode, code=None)


def verdict_at_the_end(lab, name, mode):
    launch(lab, name, mode)
    return wait_for_status(lab, lambda status: status["exit_code"] is not None)


def wait_for_status(lab, condition):
    def look():
        time.sleep(1)  # each `status` takes CPU time from the job
        status = lab.status()
        return condition(status) and status

    return wait_for(look, 300)


def progress(status):
    return status["state"], status["progress"]["step"], status["progress"]["source"]


def errors(status):
    return [finding for finding in status["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("name", COMMANDS)
def test_healthy(lab, name):
    status = verdict_at_the_end(lab, name, "healthy")
    assert progress(status) == ("succeeded", 12, "hook")
    assert status["progress"]["total_steps"] == (12 if name in KNOW_THEIR_TOTAL else None)
    assert errors(status) == []
    if name in LOSSES:
        training, evaluation = (status["metrics"][loss] for loss in LOSSES[name])
        assert status["progress"]["loss"] == training != evaluation
    else:
        assert (status["metrics"], status["progress"]["loss"]) == ({}, None)


@pytest.mark.parametrize("name", COMMANDS)
def test_hung(lab, name):
    launch(lab, name, "hang", stall_after="3s", stop_timeout="2s")
    # On a loaded machine, the start-up can look like a stall too.
    [stall] = errors(wait_for_status(lab, lambda s: progress(s) == ("stalled", 5, "hook")))
    assert (stall["id"], stall["evidence"]) == ("stalled", "observed")

    said = lab.run("stop").err
    assert "nothing was saved when tl stopped at step 5" in said
    assert HOW_TO_SAVE.get(name, "handle SIGTERM") in said


@pytest.mark.parametrize("name", COMMANDS)
def test_crashed(lab, name):
    status = verdict_at_the_end(lab, name, "crash")
    assert progress(status) == ("failed", 5, "hook")
    cause = errors(status)[0]
    assert "ValueError: the batch is bad" in cause["message"]
    assert cause["evidence"] == "observed"


@pytest.mark.parametrize("name", LOSSES)
def test_diverged(lab, name):
    status = verdict_at_the_end(lab, name, "diverge")
    assert progress(status) == ("failed", 12, "hook")
    assert [(error["id"], error["evidence"]) for error in errors(status)] == [
        ("diverged", "observed")
    ]
    assert status["metrics"][LOSSES[name][0]] is None
