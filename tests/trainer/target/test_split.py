"""A target on several devices, and one that is too large. tests/cuda checks the copies."""

import gc
import json
import weakref

import pytest
import torch
import transformers

from tests.trainer import tiny
from tests.trainer.helpers import tuned_cpu
from trainer.target import capacity, response_workers, split
from trainer.target.loading import Target
from trainer.target.random_model import build
from trainer.utils.errors import InputError

GIB = 2**30
GPUS = tuple(torch.device("cuda", n) for n in range(3))


def test_a_split_target_answers_trains_and_decodes_as_a_whole_one(tmp_path, monkeypatch, capsys):
    tuned_cpu.use(tuned_cpu.UNCOMPILED, replace=monkeypatch.setattr)
    target = tiny.make_target(tmp_path / "t", "gemma3_text", tie_word_embeddings=False)
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in tiny.PROMPTS])
    results = []
    for devices in ("cpu,cpu", "cpu+cpu+cpu,cpu+cpu"):
        shared = {"target": target, "data": data, "max_new_tokens": 8, "target_devices": devices}
        job = tiny.Job(target, data, tmp_path / devices)
        assert job.run(**shared, steps=2, prepare_batch_size=2) == 0
        said = capsys.readouterr().err
        assert tiny.command("eval", "--json", **shared, drafter=job.output) == 0
        assert json.loads(capsys.readouterr().out)["lossless"]
        results.append([job.weights(), (job.output / "responses.jsonl").read_text()])
    assert results[0] == results[1]
    assert "target-0 on cpu+cpu+cpu, target-1 on cpu+cpu, drafter-0 on cpu\n" in said


def test_the_copy_that_answered_prompts_is_freed_for_the_one_that_trains(
    llama, tmp_path, monkeypatch, request
):
    layers = weakref.WeakSet()

    def place(model, group):
        placed = split.place_for_decoding(model, group)
        layers.update(placed.model.layers)
        assert layers
        return placed

    monkeypatch.setattr(response_workers, "place_for_decoding", place)
    gc.disable()  # Python may not get round to it in time.
    request.addfinalizer(gc.enable)
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "Why?"}])
    flags = {"target": llama, "data": data, "output": tmp_path / "r.jsonl", "max_new_tokens": 2}
    assert tiny.command("prepare", **flags, target_devices="cpu+cpu") == 0
    assert not layers


def test_the_smoke_test_keeps_the_split_without_the_gpus(job, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert tiny.main([*job.arguments(target_devices="cuda:0+cuda:1", fast="off"), "--smoke"]) == 0
    assert "target_devices: cpu+cpu in place of cuda:0+cuda:1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_devices": "cuda:0+cpu"}, "cuda:0+cuda:1 shares one copy between GPUs"),
        ({"target_devices": "cuda:0+"}, "cuda:0+cuda:1 shares one copy between GPUs"),
        ({"target_devices": "cuda:62+cuda:63"}, "there is no cuda:62"),
        ({"drafter_devices": "cpu+cpu"}, "must be a list of devices"),
    ],
)
def test_a_bad_group_is_refused(job, capsys, changes, message):
    assert job.run(**changes) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "reserved", "counts"),
    [
        ((8, 8, 8), 0, [10, 11, 11]),
        ((8, 16), 0, [10, 22]),
        ((8, 8), 4, [10, 22]),
        ((8, 8), 99, [0, 32]),
    ],
)
def test_layers_are_dealt_in_order_so_that_gpus_are_equally_full(
    monkeypatch, sizes, reserved, counts
):
    monkeypatch.setattr(split, "memory_of", lambda device: sizes[device.index] * GIB)
    model, group = build(transformers.LlamaConfig(), torch.bfloat16, "meta"), GPUS[: len(sizes)]
    homes = split.assign_layers(model, model.model.layers, group, {GPUS[0]: reserved * GIB})
    assert list(homes.values()) == [d for d, n in zip(group, counts, strict=True) for _ in range(n)]


def without_weights(folder, **sizes):
    transformers.LlamaConfig(**sizes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("verb", ["train", "prepare", "bench"])
def test_a_target_larger_than_the_machine_is_refused_before_it_loads(job, tmp_path, capsys, verb):
    flags = {"target": without_weights(tmp_path / "t", intermediate_size=2**23)}
    if verb != "bench":
        flags |= {"data": job.settings["data"], "output": tmp_path / "out.jsonl"}
    assert tiny.command(verb, **flags, target_devices="cpu") == 2
    size = "takes 12,297.0" if verb == "prepare" else "up to layer 29, takes 11,528.0"
    assert f"{size} GiB in float32, but cpu has " in capsys.readouterr().err


def test_the_limit_is_the_weights_that_a_command_holds(tmp_path, monkeypatch):
    """Llama 2 7B has 6,738,415,616 weights, of which each of 32 layers has 202,383,360."""
    target = Target(str(without_weights(tmp_path, dtype="bfloat16")), torch.bfloat16)
    whole, room = 2 * 6_738_415_616, {}
    monkeypatch.setattr(capacity, "memory_of", room.get)
    room |= {GPUS[0]: whole, GPUS[1]: whole // 2, GPUS[2]: whole // 2, tiny.CPU: 0}
    capacity.require_room(target, [GPUS[:1], GPUS[1:]])
    capacity.require_room(target, [GPUS[1:2]], last_tap=14)
    with pytest.raises(InputError, match=r"over 2 such GPUs .*, or tap earlier layers"):
        capacity.require_room(target, [GPUS[1:2]], last_tap=16)
    room[GPUS[2]] -= 1
    with pytest.raises(InputError, match=r"12\.6 GiB in bfloat16, but cuda:1\+cuda:2 has 12\.6"):
        capacity.require_room(target, [GPUS[:1], GPUS[1:]])
    room[GPUS[0]] *= 2
    with pytest.raises(
        InputError, match=r"25\.1 GiB in float32, and is converted .* host's memory"
    ):
        capacity.require_room(Target(target.name, torch.float32), [GPUS[:1]])
