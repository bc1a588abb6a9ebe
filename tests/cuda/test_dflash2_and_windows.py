"""A small DFlash2 drafter with window layers, on the drafter's whole tuned path."""

from dataclasses import replace

import pytest

from tests.cuda.observed import STEPS, check_itself, observe, small_job
from tests.cuda.test_layouts import assert_sound
from tests.trainer.tiny import SCALED_ROPE
from trainer.tuned.parts import DRAFTER_PARTS, Part, Tuning

pytestmark = pytest.mark.xdist_group("rtx6000")


def test_it_passes_the_self_check_and_replays_from_a_graph():
    """A capture fails on any wait for the GPU, so this also shows that a batch has none."""
    tuning = Tuning(DRAFTER_PARTS | {Part.TARGET_ATTENTION}, spread_weights=True)
    job = small_job("cuda:0", "cuda:1,cuda:1", tuning, method="dflash2", sliding_window=64)
    # As some published drafters have it: a causal window layer, a full one, and scaled RoPE.
    published = {"sliding_layers": (0,), "is_causal": None, "rope_scaling": SCALED_ROPE["yarn"]}
    job.drafter.config = replace(job.drafter.config, **published)
    check_itself(job)
    assert job.plan.tuning == tuning
    run = observe(job)
    assert_sound(run)
    assert run.warm_up_compiles == []
    assert all(x <= limit for x, limit in zip(run.run_gib, run.warm_up_gib, strict=True))

    def replays(word):
        return sum(count for name, count in run.replayed.items() if word in name.lower())

    # In a step, each of two threads replays one batch through two layers.
    assert replays("triton_tem_fused_flex_attention_backward") == STEPS * 2 * 2
    assert replays("topk")
    # These add in an order that changes, so a resumed run would differ from an unbroken one.
    assert not any(map(replays, ("atomic", "indexfunc", "reduceadd")))
