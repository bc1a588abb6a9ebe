import itertools
import re

import torch
from safetensors.torch import load_file

from trainer.training import pipeline


def test_divergence_stops_the_run_before_it_reaches_a_checkpoint(job, capsys):
    assert job.run(lr=1e30, steps=50, checkpoint_every=1, max_skipped_steps=3) == 1
    assert "training diverged: 3 steps in a row" in capsys.readouterr().err
    assert job.column("skipped_steps")[-4:] == [0, 1, 2, 3]
    assert max(job.output.glob("checkpoints/*")).name == f"step-{job.column('step')[-4]:08d}"
    weights = [load_file(path) for path in job.output.glob("checkpoints/*/model.safetensors")]
    assert {bool(w.isfinite().all()) for saved in weights for w in saved.values()} == {True}


def test_a_step_that_is_not_finite_is_skipped_and_counted(job, monkeypatch, capsys):
    step, numbers = pipeline.Pipeline.step, itertools.count(1)

    def spoilt(self):
        sums = step(self)
        if next(numbers) in (2, 4, 5):
            self._master.norm.weight.grad[0] = torch.inf
        return sums

    monkeypatch.setattr(pipeline.Pipeline, "step", spoilt)
    assert job.run(steps=7, max_skipped_steps=3) == job.run(steps=8) == 0
    out, err = capsys.readouterr()
    assert re.findall(r"step=(\d)", out) == ["1", "3", "6", "7", "8"]
    assert "skipped step 5: its loss or gradient is not finite (3 so far)" in err
    assert job.column("skipped_steps") == [0, 1, 1, 2, 3, 3, 3, 3]
    assert [norm is None for norm in job.column("grad_norm")[:3]] == [False, True, False]
    state = load_file(job.output / "checkpoints/step-00000008/optimizer.safetensors")
    assert state["norm.weight.step"] == 5
    assert state["norm.weight.exp_avg"].isfinite().all()
