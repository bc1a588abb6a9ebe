"""A sample of the trials of scripts/faults."""

import random

import pytest

from tests.rig.kinds import in_container
from tests.rig.trials import COMMANDS, FAULTS, Trials


@in_container
@pytest.mark.parametrize("command", COMMANDS)
def test_a_fault_at_any_stage_loses_nothing(lab, command):
    trials = Trials(lab)
    stages, dice = trials.stages(command), random.Random(command)
    for fault in FAULTS:
        assert trials.run(command, dice.randint(1, len(stages) * 3 // 4), fault)
