"""Real quantized checkpoints, each beside a plain one that holds the values that it stands for."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.trainer import tiny
from trainer.target.loading import Target

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8_blocks(name, weight):
    """Qwen's and DeepSeek's format: a scale for each block, here of 16 by 16."""
    blocks = weight.unflatten(0, (-1, 16)).unflatten(2, (-1, 16))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    tensors = {name: stored.view(weight.shape), f"{name}_scale_inv": scale[:, 0, :, 0]}
    return tensors, (stored.float() * scale).view(weight.shape)


def fp8_channels(name, weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale": scale}, stored.float() * scale


def int4_groups(name, weight):
    """Eight numbers in each int32, and a scale for each 16."""
    groups = weight.unflatten(1, (-1, 16))
    scale = groups.abs().amax(2, keepdim=True) / 7
    steps = (groups / scale).round().long()
    packed = ((steps + 8).view(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    tensors = {"packed": packed, "scale": scale[..., 0], "shape": torch.tensor(weight.shape)}
    return {f"{name}_{key}": x for key, x in tensors.items()}, (steps * scale).flatten(1)


def mxfp4(name, weight):
    """gpt-oss's experts: two numbers in each byte, and a power of two for each 32."""
    groups = weight.mT.unflatten(2, (-1, 32))
    power = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**power)[..., None] - FP4).abs().argmin(-1)
    tensors = {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": power[..., 0] + 127}
    expanded = (FP4[codes] * 2**power).flatten(2).mT
    return {f"{name}_{key}": x.to(torch.uint8) for key, x in tensors.items()}, expanded


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"config_groups": {"group_0": group}, "ignore": ["lm_head"], "format": layout}
    return config | {"quant_method": "compressed-tensors", "quantization_status": "compressed"}


FLOAT8 = {"num_bits": 8, "type": "float"}
FORMATS = {
    "fp8": ("qwen3", fp8_blocks, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    "fp8 experts": (
        "qwen3_moe",
        fp8_blocks,
        {"quant_method": "fp8", "weight_block_size": [16, 16]},
    ),
    "mxfp4": ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}),
    "compressed fp8": (
        "llama",
        fp8_channels,
        compressed(
            "float-quantized",
            FLOAT8 | {"strategy": "channel"},
            FLOAT8 | {"strategy": "token", "dynamic": True},
        ),
    ),
    "compressed int4": (
        "qwen2",
        int4_groups,
        compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
    ),
}


def quantize(folder, family, pack, config):
    plain = tiny.make_target(folder / "plain", family)
    weights, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj" if pack is mxfp4 else "_proj.weight"):
            tensors, weights[name] = pack(name, weight)
            stored |= tensors
        else:
            stored[name] = weight
    quantized = shutil.copytree(plain, folder / "quantized")
    for path, tensors in ((plain, weights), (quantized, stored)):
        tensors = {name: x.contiguous() for name, x in tensors.items()}
        save_file(tensors, path / "model.safetensors", metadata={"format": "pt"})
    values = json.loads((plain / "config.json").read_text()) | {"quantization_config": config}
    (quantized / "config.json").write_text(json.dumps(values))
    return plain, quantized


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_target_is_the_plain_one_that_it_stands_for(job, tmp_path, name):
    folders = quantize(tmp_path, *FORMATS[name])
    plain, expanded = (Target(str(folder), torch.float32) for folder in folders)
    torch.testing.assert_close(expanded.model.state_dict(), plain.model.state_dict())
    assert Target(str(folders[1]), torch.bfloat16).fingerprint == expanded.fingerprint
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "Why?"}])
    for folder in folders:
        flags = {"steps": 1, "batches_per_step": 1, "max_new_tokens": 6}
        assert job.run(target=folder, data=data, output=folder / "run", **flags) == 0
    losses = [job.column("loss", folder / "run") for folder in folders]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_weights_whose_scales_were_not_applied_are_refused(job, tmp_path, capsys):
    _, folder = quantize(tmp_path, "llama", fp8_channels, {"quant_method": "mxfp4"})
    assert job.run(target=folder) == 2
    assert "did not expand model.layers.0.mlp.down_proj.weight_scale" in capsys.readouterr().err


def test_a_missing_package_gets_its_pip_command(job, tmp_path, monkeypatch, capsys):
    _, folder = quantize(tmp_path, *FORMATS["compressed int4"])
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert job.run(target=folder) == 2
    assert "-m pip install compressed-tensors\n" in capsys.readouterr().err
