"""nvidia-smi's answers when a card is lost. The lines are those of public reports."""

import pytest

from dflashctl.agent.common.errors import DriverError
from dflashctl.agent.system.nvidia import parse_gpus

NO_HANDLE = "Unable to determine the device handle for GPU"
LINES = [
    f"{NO_HANDLE}1: 0000:02:00.0: Unknown Error",
    f"{NO_HANDLE}0000:20:00.0: Unknown Error",
    f"{NO_HANDLE} 0000:0B:00.0: GPU is lost.  Reboot the system to recover this GPU",
]


def row(index, used="9"):
    return f"{index}, GPU-{index}, 550.1, {used}, 80000, 99, 60, 300, 700, H100"


@pytest.mark.parametrize("code", [0, 6, 15, 255])
@pytest.mark.parametrize("line", LINES)
def test_a_lost_card_among_others(line, code):
    gpus = parse_gpus(code, f"{row(0)}\n{line}\n{row(2)}\n")
    assert [(gpu["index"], gpu["fault"]) for gpu in gpus] == [(0, None), (1, line), (2, None)]


@pytest.mark.parametrize("code", [0, 15])
@pytest.mark.parametrize("fault", ["GPU is lost", "GPU requires reset"])
def test_a_fault_in_a_cell(fault, code):
    assert [gpu["fault"] for gpu in parse_gpus(code, row(0, f"[{fault}]"))] == [fault]


@pytest.mark.parametrize("code", [0, 6, 15, 255])
@pytest.mark.parametrize("line", LINES)
def test_a_lost_card_alone(line, code):
    with pytest.raises(DriverError, match=line[:55]) as raised:
        parse_gpus(code, f"{line}\nNo devices were found\n")
    assert raised.value.lost


@pytest.mark.parametrize(("code", "lost"), [(15, True), (9, False), (None, False)])
def test_other_failures(code, lost):
    with pytest.raises(DriverError) as raised:
        parse_gpus(code, "it failed")
    assert (raised.value.lost, raised.value.hung) == (lost, code is None)


def test_no_gpu_at_all():
    assert parse_gpus(6, "No devices were found\n") == []
