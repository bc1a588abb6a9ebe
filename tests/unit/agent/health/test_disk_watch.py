"""Disks that fill, and disks that only seem to, sampled once a second. Sizes are in GB."""

import math
import random

import pytest

from dflashctl.agent.health.disk_watch import DiskWatch


def warnings(used, size, seconds, ends=math.inf, stepping=lambda _: True):
    """The message at each second that has one, until the disk is full."""
    disk, said = DiskWatch("/data"), {}
    for now in range(seconds):
        if used(now) >= size:
            break
        disk.note(now, round((size - used(now)) * 1e9), stepping(now))
        if warning := disk.warning(ends - now):
            said[now] = warning["message"]
    return said


def checkpoints(kept, period=60, writing=1, removes_first=False):
    """Checkpoints of 10 GB, of which the job keeps the last few."""

    def used(now):
        done, since = divmod(now, period)
        if not done:
            return 0
        if since >= writing + 1:
            return 10 * min(done, kept)
        return 10 * (min(done - 1, kept - removes_first) + min(1, (since + 1) / writing))

    return used


@pytest.mark.parametrize("lasts", [30, 300, 1200])
def test_steady_growth_is_told_with_half_of_the_time_left_and_stays_told(lasts):
    said = warnings(lambda now: now, lasts, lasts)
    assert min(said) <= lasts / 2
    assert list(said) == list(range(min(said), lasts))
    assert len(set(said.values())) <= 4
    assert said[lasts - 1] == "at this rate, the disk at /data will be full within a minute"


def test_the_time_is_rounded_up():
    said = warnings(lambda now: now, 1000, 1000)
    assert [said[n].partition("full ")[2] for n in (500, 750)] == [
        "within 20 minutes",
        "within 5 minutes",
    ]


def test_a_run_that_ends_first_is_left_alone():
    assert not warnings(lambda now: now, 300, 280, ends=280)
    assert warnings(lambda now: now, 300, 280, ends=320)


def test_an_estimate_of_the_end_that_wavers_does_not_toggle_the_warning():
    disk, said = DiskWatch("/data"), []
    for now in range(250):
        disk.note(now, 300 - now, True)
        said.append(bool(disk.warning((300 - now) * (0.9 if now % 2 else 1.1))))
    assert said[-1]
    assert said == sorted(said)


def test_uneven_growth_with_temporary_files():
    noise = random.Random(1)
    extra = [noise.uniform(0, 15) for _ in range(600)]
    said = warnings(lambda now: now + extra[now], 600, 600)
    assert min(said) < 300
    assert len(said) > 0.9 * (max(said) - min(said))


@pytest.mark.parametrize("writing", [1, 10])
@pytest.mark.parametrize(("fit", "warned_by"), [(2, 2), (3, 3), (8, 6), (30, 17)])
def test_checkpoints_that_are_all_kept(fit, warned_by, writing):
    said = warnings(checkpoints(math.inf, writing=writing), 10 * fit + 5, 60 * (fit + 1))
    assert min(said) <= 60 * warned_by + writing + 2
    assert 60 * (fit + 1) - 1 in said


@pytest.mark.parametrize("period", [5, 120])
@pytest.mark.parametrize(("kept", "size"), [(1, 25), (2, 35), (3, 45), (3, 70), (5, 100)])
def test_checkpoints_that_the_job_pauses_for_and_rotates(kept, size, period):
    writing = max(1, period // 10)
    used = checkpoints(kept, period, writing)
    assert not warnings(used, size, 10 * period, stepping=lambda now: now % period > writing)


@pytest.mark.parametrize("removes_first", [False, True])
@pytest.mark.parametrize(("kept", "size"), [(1, 35), (2, 45), (3, 55), (5, 110)])
def test_checkpoints_that_are_written_and_rotated_while_the_job_steps(kept, size, removes_first):
    assert not warnings(checkpoints(kept, 120, 12, removes_first), size, 1200)


@pytest.mark.parametrize("removes_first", [False, True])
def test_a_tight_rotation_is_doubted_only_until_it_has_been_seen(removes_first):
    said = warnings(checkpoints(3, 120, 12, removes_first), 33 if removes_first else 43, 1200)
    assert max(said, default=0) < 6 * 120


@pytest.mark.parametrize("seed", range(3))
def test_scratch_files_that_come_and_go(seed):
    sizes = random.Random(seed)
    used = [sizes.uniform(0, 80) for _ in range(1000)]
    assert not warnings(used.__getitem__, 100, 1000)


def test_growth_beneath_a_rotation():
    rotated = checkpoints(2, 60, 5)
    assert min(warnings(lambda now: rotated(now) + now / 8, 180, 1200)) < 800


@pytest.mark.parametrize("size", [130, 200, 1000])
def test_a_download_before_the_first_step_and_a_log_after_it(size):
    def used(now):
        return min(now, 100) + now / 1e4

    assert not warnings(used, size, 1000, stepping=lambda now: now > 110)


def test_one_large_file_in_the_midst_of_the_training():
    assert not warnings(lambda now: 90 * (now > 50) + now / 1e4, 100, 1000)


def test_a_download_that_does_not_fit():
    assert min(warnings(lambda now: now, 600, 600, stepping=lambda _: False)) < 0.9 * 600


def test_the_warning_goes_when_the_growth_stops():
    assert 190 < max(warnings(lambda now: min(now, 200), 300, 600)) < 220


@pytest.mark.parametrize("steps_on", [True, False])
def test_the_warning_goes_when_space_is_freed(steps_on):
    said = warnings(lambda now: now % 200, 300, 260, stepping=lambda now: steps_on or now < 190)
    assert max(said) == 199


def test_the_warning_returns_when_the_disk_is_as_full_again():
    said = warnings(lambda now: now - 150 * (now >= 150), 300, 450)
    assert 250 < min(now for now in said if now > 150) < 320


def test_a_disk_that_was_full_is_warned_of_as_early_the_next_time():
    disk = DiskWatch("/data")
    for now in range(100):
        disk.note(now, 100 - now, True)
    disk.note_full()
    for now in range(100, 150):
        disk.note(now, 200 - now, True)
    assert disk.warning(math.inf)
