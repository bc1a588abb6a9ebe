"""What a series of readings says about a run's GPUs."""

import math
import random

import pytest

from dflashctl.agent.common.errors import DriverError
from dflashctl.agent.health.gpu_watch import GpuWatch
from dflashctl.agent.system.nvidia import parse_gpus

LOST = "Unable to determine the device handle for GPU1: 0000:02:00.0: Unknown Error"


def row(index, name=None, used=100):
    return f"{index}, GPU-{name or index}, 550.1, {round(used)}, 80000, 99, 60, 300, 700, H100"


def reading(*lines, devices=None):
    gpus = parse_gpus(0, "\n".join(lines))
    return {"gpus": gpus, "devices": devices or [gpu["index"] for gpu in gpus]}


def warned(used, minutes=300, ends=math.inf, first_step=0):
    """The minutes at which the memory is said to grow."""
    watch, said = GpuWatch("0"), []
    for minute in range(minutes):
        watch.note(
            reading(row(0, used=min(80000, used(minute)))), 60 * minute, minute >= first_step
        )
        if watch.warnings(60 * (ends - minute)):
            said.append(minute)
    return said


@pytest.mark.parametrize("lasts", [20, 200])
def test_a_leak_is_told_with_half_of_the_time_left(lasts):
    said = warned(lambda minute: 40000 + 40000 * minute / lasts, lasts)
    assert said == list(range(said[0], lasts))
    assert said[0] <= lasts * 0.55


def test_a_leak_under_a_cache_that_is_emptied_now_and_then():
    assert warned(lambda minute: 40000 + 180 * minute + 1000 * (minute % 4), 200)[0] < 120


def test_a_leak_that_the_run_outruns_or_that_stops():
    assert not warned(lambda minute: 40000 + 200 * minute, 180, ends=180)
    assert 150 <= warned(lambda minute: 40000 + 200 * min(minute, 150))[-1] < 165


def longest_batch_so_far(seed):
    lengths = random.Random(seed)
    peaks = [max(lengths.gauss(66000, 2500) for _ in range(100)) for _ in range(300)]
    return lambda minute: max(peaks[: minute + 1])


@pytest.mark.parametrize(
    "used",
    [
        lambda minute: 79500,
        lambda minute: 79000 + 400 * (minute % 3),
        lambda minute: min(79000, 20000 + 20000 * minute),
        lambda minute: 78000 - 50000 * math.exp(-minute / 2),
        lambda minute: 78000 - 50000 * math.exp(-minute / 5),
        lambda minute: 50000 + 3000 * math.log(1 + minute),
        lambda minute: min(76000, 30000 + 8000 * minute),
        lambda minute: 60000 + 18000 * (minute > 100),
        lambda minute: 40000 + 1900 * (minute % 20) * (minute % 20 < 5),
        *map(longest_batch_so_far, range(5)),
    ],
)
def test_memory_that_settles(used):
    assert not warned(used)


def test_weights_that_load_slowly():
    assert not warned(lambda minute: min(79000, 2000 * minute), first_step=40)


@pytest.mark.parametrize(
    ("visible", "opened", "in_use"),
    [
        ("1", (), True),
        ("GPU-1", (), True),
        ("0", (5, 7), None),
        (None, (5,), True),
        (None, (7,), None),
        (None, (), False),
    ],
)
def test_whose_card_is_lost(visible, opened, in_use):
    watch = GpuWatch(visible)
    watch.opened.update(opened)
    watch.note(reading(row(0), row(1), devices=[7, 5]), 0, True)
    watch.note(reading(row(0), LOST), 60, True)
    lost = {"message": f"GPU 1 reports '{LOST}'", "in_use": in_use}
    assert watch.lost == (None if in_use is None else lost)
    watch.note(reading(row(0), row(1)), 120, True)
    assert watch.lost is None


def test_a_card_that_vanishes_and_leaves_its_number_to_another():
    watches = [GpuWatch("0"), GpuWatch("1")]
    for watch in watches:
        watch.note(reading(row(0, "a"), row(1, "b")), 0, True)
        watch.note(reading(row(0, "b")), 60, True)
    assert watches[0].lost["message"] == "nvidia-smi no longer lists GPU 0"
    assert watches[1].lost is None


@pytest.mark.parametrize(("visible", "in_use"), [("0", False), ("0,1", True)])
def test_an_answer_that_does_not_say_which_card_is_lost(visible, in_use):
    watch = GpuWatch(visible)
    watch.note(reading(row(0), row(1)), 0, True)
    watch.note_error(DriverError("upgraded"))
    assert watch.lost is None
    watch.note_error(DriverError("gone", lost=True))
    assert watch.lost == {"message": "gone", "in_use": in_use}


def test_only_a_second_hang_in_a_row_is_a_warning():
    watch, hang, counts = GpuWatch(None), DriverError("no answer", hung=True), []
    for hangs in (True, False, True, True, False):
        watch.note_error(hang) if hangs else watch.note(reading(row(0)), 0, True)
        counts.append(len(watch.warnings(math.inf)))
    assert counts == [0, 0, 0, 1, 0]
