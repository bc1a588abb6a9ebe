"""Each shipped GPU recipe at Qwen3-8B's size, with its real compiled kernels.

test_guards.py shows that each of these checks can fail.
"""

import functools

import pytest

from tests.cuda.observed import STEPS, in_a_new_process, shipped_recipe
from tests.mock_cuda.job import EXAMPLES
from tests.mock_cuda.runner import CARDS
from trainer.tuned import parts
from trainer.tuned.parts import Part

GPUS = {"qwen3-8b": [0], "qwen3-8b-ranks": [3], "qwen3-8b-8gpu": list(range(8))}
DEFAULT_PARTS = {part.name for part in set(Part) - parts.GRAPHS}


@functools.cache
def observed(name, card, **flags):
    # The self-check draws real weights, which is too slow to do for eight GPUs.
    return in_a_new_process(shipped_recipe, card, name=name, checked=len(GPUS[name]) == 1, **flags)


def on(card, name, **flags):
    """One worker takes all runs of a card, since they share compiled kernels."""
    label = "-".join([card, name, *flags])
    return pytest.param((name, card, flags), id=label, marks=pytest.mark.xdist_group(card))


TUNED = [on(card, name) for card in CARDS for name in GPUS]
GRAPHS, OFF = on("h100", "qwen3-8b", cuda_graphs=True), on("h100", "qwen3-8b", fast="off")
every_run = pytest.mark.parametrize("run", [*TUNED, GRAPHS, OFF], indirect=True)


@pytest.fixture
def run(request):
    name, card, flags = request.param
    found = observed(name, card, **flags)
    found.name = name
    return found


def launched(kernels, word):
    return any(word in name for name in kernels)


def test_every_gpu_recipe_is_tested():
    assert {path.stem for path in EXAMPLES.glob("*.yaml") if "cuda" in path.read_text()} == {*GPUS}


@every_run
def test_it_fits_and_the_warm_up_reaches_the_peak_of_memory(run):
    # A run that does not fit raises, since the mock has only the card's memory.
    assert min(run.run_gib) > 10
    assert run.retries == 0
    assert all(x <= limit for x, limit in zip(run.run_gib, run.warm_up_gib, strict=True))


@every_run
def test_nothing_compiles_after_the_warm_up(run):
    assert run.late_compiles == []


@every_run
def test_it_uses_its_own_gpus_and_no_other(run):
    assert run.wrong_gpu == []
    assert run.contexts == GPUS[run.name]


@every_run
def test_streams_do_not_race(run):
    assert run.races == []


@pytest.mark.parametrize("run", TUNED, indirect=True)
def test_the_tuned_kernels_run(run):
    assert set(run.parts) == DEFAULT_PARTS
    for word in ("flash_fwd", "silu", "flex_attention_backward", "softmax"):
        assert launched((name for name in run.kernels if "at::native" not in name), word)
    assert not launched(run.kernels, "fmha_cutlass")


@pytest.mark.parametrize("run", [*TUNED, GRAPHS], indirect=True)
def test_after_the_self_check_the_warm_up_has_nothing_to_compile(run):
    was_checked = len(run.gpus) == 1
    assert bool(run.warm_up_compiles) != was_checked


@pytest.mark.parametrize("run", [GRAPHS], indirect=True)
def test_all_but_a_steps_last_backward_pass_is_replayed(run):
    assert set(run.parts) == {part.name for part in Part}
    assert run.bad_captures == []
    assert launched(run.replayed, "flash_fwd")
    assert not launched(run.kernels, "flash_fwd")
    backward = "triton_tem_fused_flex_attention_backward"
    replayed, direct = (
        sum(n for name, n in x.items() if backward in name) for x in (run.replayed, run.kernels)
    )
    assert (replayed, direct) == (STEPS * 7 * 5, STEPS * 5)


@pytest.mark.parametrize("run", [OFF], indirect=True)
def test_fast_off_compiles_only_flex(run):
    compiled = [name for name in run.kernels if name.startswith("triton")]
    assert compiled
    assert all("flex" in name for name in compiled)
