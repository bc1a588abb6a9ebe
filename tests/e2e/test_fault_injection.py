"""A sample of the trials of scripts/faults."""

import random
from contextlib import closing

import pytest

from tests.rig.kinds import in_container, under_systemd
from tests.rig.trials import COMMANDS, FAULTS, OWN_TRIALS, Trials


@pytest.fixture
def trials(lab):
    with closing(Trials(lab)) as trials:
        yield trials


def numbers(stages, name):
    return [number for number, stage in enumerate(stages, 1) if stage == name]


@in_container
@pytest.mark.parametrize("command", COMMANDS)
def test_a_fault_at_any_stage_loses_nothing(trials, command):
    stages, dice = trials.stages(command), random.Random(command)
    for fault in FAULTS:
        assert trials.run(command, dice.randint(1, len(stages) * 3 // 4), fault)


@in_container
def test_an_agent_that_dies_halfway_through_push_sweep_or_rm_loses_nothing(trials):
    for command in OWN_TRIALS:
        assert trials.run(command, len(trials.stages(command)) // 2, "kill the agent")


@under_systemd
def test_neither_a_freeze_nor_a_reboot_during_a_stop_costs_the_checkpoint(trials):
    sigterm = numbers(trials.stages("stop"), "os.kill")[1]  # the first goes to the supervisor
    assert trials.run("stop", sigterm, "freeze")
    assert trials.run("stop", sigterm, "reboot")


@under_systemd
def test_the_next_resume_finishes_one_that_was_cut_short(trials):
    first, *_, last = numbers(trials.stages("resume"), "socket.bind")  # one for each worker
    assert trials.run("resume", last, "kill the agent")
    assert trials.run("resume", first, "cut the power")


@under_systemd
def test_a_power_cut_leaves_no_part_of_a_sweep(trials):
    renames = numbers(trials.stages("sweep"), "os.rename")  # five records and the index come last
    assert trials.run("sweep", renames[-3], "cut the power")
