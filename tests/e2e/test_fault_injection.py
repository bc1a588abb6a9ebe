"""A sample of the trials of scripts/faults."""

import random
from contextlib import closing

import pytest

from tests.rig.kinds import in_container, under_systemd
from tests.rig.trials import COMMANDS, FAULTS, Trials


def strike(lab, command, faults):
    with closing(Trials(lab)) as trials:
        stages, dice = trials.stages(command), random.Random(command)
        for fault in faults:
            assert trials.run(command, dice.randint(1, len(stages) * 3 // 4), fault)


@in_container
@pytest.mark.parametrize("command", COMMANDS)
def test_a_fault_at_any_stage_loses_nothing(lab, command):
    strike(lab, command, FAULTS)


@under_systemd
@pytest.mark.parametrize(
    ("command", "faults"),
    [("stop", ["reboot", "freeze"]), ("resume", ["cut the power", "kill the agent"])],
)
def test_a_run_and_its_queue_outlast_a_fault_of_the_host_or_of_resume(lab, command, faults):
    strike(lab, command, faults)
