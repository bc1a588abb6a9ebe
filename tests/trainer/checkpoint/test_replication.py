"""Checkpoints of ranks that share no disk."""

import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from tests.trainer import tiny
from tests.trainer.checkpoint.test_resume import FORMAT_1, flip_a_bit
from tests.trainer.helpers import forked_ranks
from trainer.checkpoint import storage
from trainer.checkpoint.replication import CheckpointId, choose
from trainer.training import loop
from trainer.utils import log as trainer_log


def kept(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def steps(*numbers):
    return [f"step-{number:08d}" for number in numbers]


def signal_during(step):
    """The signal comes once the ranks have agreed to take this step."""
    update = loop.Loop._update

    def signalled(self):
        if self._run.record.step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(self)

    loop.Loop._update = signalled


def die_while_saving(step):
    """With the files written, and not yet under their name."""
    fill = storage._fill

    def killed(folder, record, files):
        fill(folder, record, files)
        if record.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    storage._fill = killed


@pytest.mark.parametrize("sharded", [False, True])
def test_a_kill_while_saving_resumes_from_the_step_that_all_hold(job, tmp_path, sharded):
    job.settings |= {"checkpoint_every": 1, "keep_checkpoints": 2, "shard_optimizer": sharded}
    a, b, pair = tmp_path / "a", tmp_path / "b", forked_ranks.disks(job, "ab")
    forked_ranks.train(job, forked_ranks.disks(job, "yz"))

    for attempt in (1, 2):
        endings = forked_ranks.run(job, pair, faults={1: partial(die_while_saving, 4)})
        assert [ending.code for ending in endings] == [1, -9]
        assert "lost a peer rank while saving a checkpoint" in endings[0].log
        assert [name for name in kept(a) if name.startswith("step")] == steps(2, 3, 4), attempt
        assert kept(b) == [".partial", *steps(2, 3)]
    for log in forked_ranks.train(job, pair):
        assert "step 4 is not in every output folder; falling back to 3\n" in log
        assert "resuming after step 3\n" in log
    assert kept(a) == [*steps(5, 6), "unshared-1-step-00000004", "unshared-2-step-00000004"]
    assert kept(b) == steps(5, 6)
    assert job.weights(a) == job.weights(b) == job.weights(tmp_path / "y")
    assert job.column("loss", a) == job.column("loss", b) == job.column("loss", tmp_path / "y")


def test_a_run_moves_between_world_sizes_shardings_and_disks(job, tmp_path):
    job.settings |= {"steps": 12, "batches_per_step": 4}
    assert job.run() == 0

    def until(step, names, **changes):
        """One rank alone is told to stop. Ranks finish that step, and one process does not."""
        faults = {len(names) - 1: partial(signal_during, step + (len(names) == 1))}
        endings = forked_ranks.run(job, forked_ranks.disks(job, names), faults=faults, **changes)
        assert [ending.code for ending in endings] == [143] * len(names), endings
        assert all(kept(tmp_path / name)[-1:] == steps(step) for name in names)
        assert all(
            e.log.endswith("stopped by SIGTERM; the same command resumes\n") for e in endings
        )
        return endings[0].log

    assert "all ranks stop, since rank 1 was stopped by SIGTERM" in until(2, "ab")
    # Rank 0 is a new node.
    copied = f"copied {tmp_path}/c/checkpoints/step-00000002 from rank 1"
    assert copied in until(4, "cab", shard_optimizer=True)
    # Two of the three shards' disks are gone.
    until(5, "b")
    # One was away while the other trained on, which loses nothing.
    assert "resuming after step 5" in until(7, "aabb", shard_optimizer=True)
    # One is far behind, and the other new.
    until(9, "cda")
    assert job.run(output=tmp_path / "d") == 0
    for name in ("step", "loss", "grad_norm", "tokens"):
        assert job.column(name, tmp_path / "d") == pytest.approx(job.column(name), rel=1e-4)


def test_a_damaged_copy_falls_back_on_every_disk(job, tmp_path):
    job.settings |= {"checkpoint_every": 3}
    a, b, pair = tmp_path / "a", tmp_path / "b", forked_ranks.disks(job, "ab")
    forked_ranks.train(job, pair)
    unbroken = job.weights(a)
    flip_a_bit(b / "checkpoints/step-00000006/optimizer.safetensors")
    logs = forked_ranks.train(job, pair)
    assert "is damaged: optimizer.safetensors does not match its checksum" in logs[1]
    assert all("resuming after step 3" in log for log in logs)
    assert kept(b) == ["damaged-1-step-00000006", *steps(3, 6)]
    assert job.weights(a) == job.weights(b) == unbroken

    for path in tmp_path.glob("[ab]/checkpoints/step-*/model.safetensors"):
        flip_a_bit(path)
    for ending in forked_ranks.run(job, pair):
        assert (ending.code, "the run has no intact checkpoint" in ending.log) == (2, True)


def test_a_disk_with_another_runs_checkpoints_is_left_alone(job, tmp_path):
    assert job.run(output=tmp_path / "a", steps=3) == job.run(seed=1, steps=2) == 0
    before = job.weights()
    first, second = forked_ranks.run(job, [{"output": tmp_path / "a"}, {}])
    assert (second.code, "belongs to another run" in second.log) == (2, True)
    assert (first.code, "lost a peer rank" in first.log) == (1, True)
    assert (kept(job.output), job.weights()) == (steps(2), before)


def test_a_finished_run_gives_a_new_disk_its_checkpoint_and_drafter(job, tmp_path):
    assert job.run(steps=2) == 0
    for _ in range(2):
        logs = forked_ranks.train(
            job, [{}, {"output": tmp_path / "b"}], steps=2, shard_optimizer=True
        )
        assert all("already finished, at step 2" in log for log in logs)
    assert job.weights(tmp_path / "b") == job.weights()
    assert (tmp_path / "b/drafter/model.safetensors").exists()


def test_an_older_copy_of_the_folder_does_not_undo_the_steps_of_one_process(job, tmp_path):
    assert job.run(steps=1) == 0
    shutil.copytree(job.output, tmp_path / "b")
    assert job.run(steps=3) == 0
    for log in forked_ranks.train(job, [{}, {"output": tmp_path / "b"}], steps=4):
        assert "resuming after step 3" in log


def test_one_process_neither_reads_nor_writes_its_lock(job, monkeypatch):
    """On an SMB share, I/O on a locked file fails through any other descriptor: see flock(2)."""
    real_open, opened = Path.open, []

    def open_once(path, *args, **kwargs):
        if path.name == ".lock" and path in opened:
            raise PermissionError(errno.EACCES, "Permission denied")
        opened.append(path)
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_once)
    assert job.run(steps=1) == 0
    assert (job.output / ".lock").stat().st_size == 0


def test_one_process_stays_quiet_if_its_caller_asked(job, monkeypatch, capsys):
    monkeypatch.setattr(trainer_log, "_quiet", True)
    assert job.run(steps=1) == 0
    assert "saved " not in capsys.readouterr().err


def test_a_stored_format_1_run_resumes_on_ranks(tmp_path):
    job = tiny.Job(FORMAT_1 / "target", FORMAT_1 / "rows.jsonl", tmp_path / "out")
    shutil.copytree(FORMAT_1 / "run", job.output)
    unbroken = job.column("loss")
    settings = {"steps": 4, "drafter_layers": 1, "max_new_tokens": 8, "shard_optimizer": True}
    for log in forked_ranks.train(job, [{"output": tmp_path / "new"}, {}], **settings):
        assert "resuming after step 2" in log
    assert job.column("loss", tmp_path / "new") == pytest.approx(unbroken, rel=1e-4)


def held(*numbers, start="first", disks="a b"):
    return [CheckpointId(number, start, disks) for number in numbers]


@pytest.mark.parametrize(
    ("holdings", "chosen"),
    [
        ({"a": [], "b": []}, []),
        ({"a": held(2, 4), "b": held(2)}, held(2)),
        ({"a": held(2), "b": []}, held(2)),
        ({"a": held(2, 4), "b": held(2), "c": []}, held(2)),
        ({"a": held(8, 10), "b": held(2, 4)}, held(10)),
        ({"a": held(2) + held(4, disks="a c"), "b": held(2)}, held(4, disks="a c")),
        ({"a": held(2, 4), "b": held(2) + held(4, start="second")}, held(2)),
        ({"a": held(2, 4)}, held(4)),
    ],
)
def test_the_choice_of_a_checkpoint(holdings, chosen):
    assert choose(list(holdings.items())) == next(iter(chosen), None)
