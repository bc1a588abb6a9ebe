"""Several ranks train what one process trains."""

import os
import re
import threading
from functools import partial
from math import inf, nan

import pytest
import torch
from safetensors.torch import load_file

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks
from trainer.data import packing
from trainer.distributed import collectives
from trainer.training import pipeline, replica
from trainer.utils.files import exclusive


def newest_state(output):
    folder = max(output.glob("checkpoints/step-*"))
    return load_file(folder / "model.safetensors") | load_file(folder / "optimizer.safetensors")


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        (2, {"batches_per_step": 6, "drafter_devices": "cpu,cpu", "target_devices": "cpu,cpu"}),
        # Uneven shares, an idle drafter thread, and buckets that need padding.
        (3, {"batches_per_step": 4, "drafter_devices": "cpu,cpu", "shard_optimizer": True}),
    ],
)
def test_ranks_on_one_disk_train_what_one_process_does(job, tmp_path, size, changes):
    rows = [*tiny.PAIRS, *({"prompt": text} for text in tiny.PROMPTS)]
    job.settings |= changes | {"data": tiny.write_rows(tmp_path / "d.jsonl", rows)}
    job.settings |= {"max_new_tokens": 8, "held_out_rows": 5, "held_out_every": 4}
    job.settings |= {"checkpoint_every": 2, "keep_checkpoints": 2, "trackers": "tensorboard"}
    first, *others = forked_ranks.train(job, [{}] * size, node_size=size)
    alone = tmp_path / "alone"
    assert job.run(output=alone) == 0

    ours, theirs = (tiny.read_jsonl(folder / "metrics.jsonl") for folder in (job.output, alone))
    for record, expected in zip(ours, theirs, strict=True):
        assert record.keys() == expected.keys()
        assert (record["rank_wait_s"] > 0, expected["rank_wait_s"]) == (True, 0)
        for name in (name for name in expected if not name.endswith(("_s", "mfu"))):
            assert record[name] == pytest.approx(expected[name], rel=1e-4), name
    torch.testing.assert_close(newest_state(job.output), newest_state(alone), rtol=1e-3, atol=1e-5)
    assert re.findall(r"^step=(\d)/6 loss=", first, re.MULTILINE) == list("123456")
    assert others == [""] * (size - 1)
    for name in (".", "checkpoints", "tokens", "drafter"):
        assert sorted(os.listdir(job.output / name)) == sorted(os.listdir(alone / name))
    assert len(os.listdir(job.output / "tensorboard")) == 1
    assert (job.output / "responses.jsonl").read_text() == (alone / "responses.jsonl").read_text()


def print_what_is_packed():
    pack = packing.pack

    def noted(documents, *rest):
        if threading.current_thread().name == "data":
            for document in documents:
                os.write(1, f"packed {tiny.tokenizer().decode(document.ids)}\n".encode())
        return pack(documents, *rest)

    packing.pack = noted


def test_ranks_share_out_the_rows_and_each_node_reports(job, tmp_path):
    texts = [f"{n:04}" for n in range(24)]
    data = tiny.write_rows(tmp_path / "t.jsonl", [{"text": text} for text in texts])
    faults = dict.fromkeys(range(4), print_what_is_packed)
    settings = {"data": data, "batch_tokens": 8, "batches_per_step": 4, "steps": 3}
    logs = forked_ranks.train(
        job, forked_ranks.disks(job, "aabb"), node_size=2, faults=faults, **settings
    )
    packed = [re.findall(r"packed (\d+)", log) for log in logs]
    assert [len(own) for own in packed] == [6] * 4
    assert sorted(text for own in packed for text in own) == texts
    progress = [re.findall(r"step=.* tok/s", log) for log in logs]
    assert (len(progress[0]), progress[1:]) == (3, [[], progress[0], []])
    assert job.column("tokens", tmp_path / "b") == [32] * 3
    assert "ranks: 4 on gloo, with 2 output folders; this is rank 2" in logs[2]
    a, b = ((tmp_path / name / "drafter/model.safetensors").read_bytes() for name in "ab")
    assert a == b


def hold_the_backward_pass_until_a_sum_is_done():
    """The last weight's gradient waits for the first layer's sum, so without overlap it hangs."""
    start_all_reduce, connect = collectives.Ranks.start_all_reduce, pipeline.Pipeline.connect
    summed = threading.Semaphore(0)

    def counted(*args):
        pending = start_all_reduce(*args)
        pending.future.add_done_callback(lambda _: summed.release())
        return pending

    def hold(_gradient):
        # The final norm and both layers.
        assert all(summed.acquire(timeout=20) for _ in range(3))

    def connected(self, *args, **kwargs):
        self._replicas[0].drafter.fc.weight.register_hook(hold)
        connect(self, *args, **kwargs)

    collectives.Ranks.start_all_reduce, pipeline.Pipeline.connect = counted, connected


def test_layers_are_summed_while_the_backward_pass_runs(job):
    faults = {0: hold_the_backward_pass_until_a_sum_is_done}
    forked_ranks.train(job, [{}, {}], faults=faults, batches_per_step=2, steps=1)
    assert job.column("step") == [1]


def print_the_collectives():
    def noted(name, original, *args, **kwargs):
        sizes = [x.numel() for x in args if isinstance(x, torch.Tensor)]
        os.write(1, f"collective {threading.current_thread().name} {name} {sizes}\n".encode())
        return original(*args, **kwargs)

    for name in dir(torch.distributed):
        original = getattr(torch.distributed, name)
        if re.match("all_|reduce_scatter|broadcast|barrier", name) and callable(original):
            setattr(torch.distributed, name, partial(noted, name, original))


def test_collectives_come_from_one_thread_in_one_order(job):
    layouts = [{"drafter_devices": "cpu,cpu,cpu"}, {"target_devices": "cpu,cpu"}]
    settings = {"batches_per_step": 7, "held_out_rows": 2, "shard_optimizer": True, "steps": 2}
    logs = forked_ranks.train(
        job, layouts, faults=dict.fromkeys((0, 1), print_the_collectives), **settings
    )
    first, second = (re.findall(r"collective (\S+) (.*)", log) for log in logs)
    assert first == second
    assert {thread for thread, _ in first} == {"collectives_0"}
    assert sum(call.startswith("reduce_scatter") for _, call in first) == 2 * 4


def spoil_the_second_step(what):
    backpropagate, calls = replica.backpropagate, []

    def spoilt(drafter, *arguments):
        calls.append(1)
        # The warm-up is the first call.
        if len(calls) == 3 and what == "gradient":
            hook = drafter.fc.weight.register_hook(lambda g: g.index_fill(0, torch.tensor(0), inf))
            sums = backpropagate(drafter, *arguments)
            hook.remove()
            return sums
        sums = backpropagate(drafter, *arguments)
        return sums.index_fill(0, torch.tensor(0), nan) if len(calls) == 3 else sums

    replica.backpropagate = spoilt


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_one_rank_spoils_is_skipped_by_all(job, tmp_path, what):
    faults = {1: partial(spoil_the_second_step, what)}
    settings = {"batches_per_step": 2, "steps": 4, "shard_optimizer": True}
    logs = forked_ranks.train(job, forked_ranks.disks(job, "ab"), faults=faults, **settings)
    assert all("skipped step 2: " in log for log in logs)
    assert job.column("skipped_steps", tmp_path / "a") == [0, 1, 1, 1]
    assert job.weights(tmp_path / "a") == job.weights(tmp_path / "b")
    assert all(x.isfinite().all() for x in newest_state(tmp_path / "a").values())


def test_another_trainer_in_one_output_stops_all_ranks(job, tmp_path):
    with exclusive(tmp_path / "b/.lock", tmp_path / "b"):
        endings = forked_ranks.run(job, forked_ranks.disks(job, "ab"))
    for ending in endings:
        assert ending.code == 2
        assert f"rank 1: another trainer is writing to {tmp_path / 'b'}" in ending.log


def test_one_process_ignores_the_settings_for_ranks(job, tmp_path, capsys):
    assert job.run(output=tmp_path / "plain") == 0
    assert job.run(backend="nccl", shard_optimizer=True) == 0
    assert job.weights() == job.weights(tmp_path / "plain")
    assert not re.search(r"\brank", capsys.readouterr().err)
