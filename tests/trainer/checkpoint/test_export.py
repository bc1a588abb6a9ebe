import shutil

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.trainer import tiny


def test_any_checkpoint_exports_without_the_target_or_the_optimizer(job, llama, tmp_path):
    target = shutil.copytree(llama, tmp_path / "target")
    assert job.run(target=target, checkpoint_every=3) == 0
    shutil.rmtree(target)
    earlier = job.output / "checkpoints/step-00000003"
    (earlier / "optimizer.safetensors").unlink()
    for source, step in ((earlier, 3), (job.output, 6)):
        folder = tmp_path / "exports" / str(step)
        assert tiny.command("export", checkpoint=source, output=folder) == 0
        served = load_file(folder / "model.safetensors")
        stored = load_file(job.output / f"checkpoints/step-{step:08d}/model.safetensors")
        assert all(torch.equal(served[name], w.bfloat16()) for name, w in stored.items())
        assert (folder / "config.json").read_text() == (
            job.output / "drafter/config.json"
        ).read_text()


def test_export_replaces_nothing_and_names_a_wrong_source(job, llama, tmp_path, capsys):
    assert job.run(steps=1) == 0
    assert tiny.command("export", checkpoint=job.output, output=llama) == 2
    assert "already holds config.json, model.safetensors" in capsys.readouterr().err
    assert tiny.command("export", checkpoint=llama, output=tmp_path / "new") == 2
    assert "holds no checkpoint" in capsys.readouterr().err


def test_exports_of_one_checkpoint_have_the_same_bytes(job, tmp_path):
    """safetensors orders the metadata at random, so one pair could agree by chance."""
    assert job.run(steps=1) == 0
    folders = [tmp_path / str(number) for number in range(16)]
    for folder in folders:
        assert tiny.command("export", checkpoint=job.output, output=folder) == 0
    paths = [folder / "model.safetensors" for folder in (*folders, job.output / "drafter")]
    assert len({path.read_bytes() for path in paths}) == 1
    assert safe_open(paths[0], "pt").metadata().items() >= {("format", "pt"), ("step", "1")}
