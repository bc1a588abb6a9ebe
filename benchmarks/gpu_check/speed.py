"""Timing at the full size. Each of these has the GPU to itself."""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch

from benchmarks.gpu_check.check import CheckFailed, Setup, Skipped
from benchmarks.gpu_check.training import drafter_config, new_drafter, plan_for, target_config
from benchmarks.gpu_check.tuned import tuned_plan
from trainer.commands.bench import time_steps
from trainer.data.packing import pack
from trainer.data.tokenization import Document
from trainer.distributed.routes import mark
from trainer.lm_head import FrozenHead
from trainer.target.random_model import random_model
from trainer.training.plan import Plan
from trainer.training.replica import Replica
from trainer.utils.seeds import generator

_UNTIMED_BATCHES, _TIMED_BATCHES = 2, 5


def tuned(setup: Setup) -> Iterator[str]:
    yield from _bench(setup, tuned_plan(setup.full, setup.devices), is_baseline=True)


def reference(setup: Setup) -> Iterator[str]:
    yield from _bench(setup, plan_for(setup.full, setup.devices[:1], fast="off"))


def with_the_graph(setup: Setup) -> Iterator[str]:
    yield from _bench(setup, tuned_plan(setup.full, setup.devices, cuda_graphs=True))


def _bench(setup: Setup, plan: Plan, *, is_baseline: bool = False) -> Iterator[str]:
    """What `trainer bench` would print."""
    size = setup.full
    # A run would leave the layers after the last tap on the CPU.
    config = target_config(size, depth=drafter_config(size).target_layer_ids[-1] + 1)
    model = random_model(config, plan.dtype, plan.target_devices[0])
    drafter = plan.distribute(new_drafter(size))
    result = time_steps(model, drafter, plan)
    yield f"{size.name}, {plan.batches_per_step} batches of {plan.shape.tokens} tokens a step"
    yield result.summary()
    if not all(weight.isfinite().all() for weight in drafter.parameters()):
        raise CheckFailed("the steps left weights that are not finite")
    baseline = setup.folder / "tuned-tokens-per-s"
    if is_baseline:
        baseline.write_text(str(result.tokens_per_s))
    elif baseline.exists():
        ratio = float(baseline.read_text()) / result.tokens_per_s
        yield f"the default, tuned path is {ratio:.2f} times as fast as this"


def beside_specforge(setup: Setup) -> Iterator[str]:
    """The drafter's forward pass, loss and backward pass. One document: SpecForge cannot pack."""
    if not importlib.util.find_spec("specforge"):
        raise Skipped("specforge is not installed")
    from benchmarks.specforge_peer import peer

    plan, draws = tuned_plan(setup.full, setup.devices), generator(0, "specforge")
    device, shape, drafter = plan.drafter_devices[0], plan.shape, new_drafter(setup.full)
    words = torch.randn(setup.full.words, setup.full.width, device=device, dtype=plan.dtype) * 0.02
    taps = torch.randn(shape.tokens, drafter.fc.in_features, device=device, dtype=plan.dtype)
    ids = torch.randint(len(words), (shape.tokens,), generator=draws)
    batch = pack([Document(ids, torch.ones_like(ids, dtype=torch.bool))], shape, draws, 1).to(
        device
    )
    head = FrozenHead(words, words)

    replica = Replica(drafter, head, plan.tuning)
    replica.drafter.load_state_dict(drafter.state_dict())

    def our_batch() -> torch.Tensor:
        sums = replica.backpropagate(batch, taps, plan.weighting)
        return sums[0] / sums[1]

    ours, loss = _time(our_batch, device)
    yield f"ours: {ours:.3f} s a batch, with fp32 gradients; the loss is {loss:.2f}"

    # As SpecForge trains by default: flex attention, and weights and gradients in bf16.
    attention = "flex_attention" if device.type == "cuda" else "sdpa"
    with device:
        model = peer(drafter, head, attention, num_anchors=shape.anchors, loss_decay_gamma=7)
    model.to(device, plan.dtype)

    def their_batch() -> torch.Tensor:
        mean: torch.Tensor = model(batch.ids[None], taps[None], taps.new_ones(1, shape.tokens))[0]
        torch.autograd.backward(mean)
        return mean.detach()

    theirs, loss = _time(their_batch, device)
    yield f"SpecForge: {theirs:.3f} s a batch, with bf16 gradients; the loss is {loss:.2f}"
    yield f"ours is {theirs / ours:.2f} times as fast"


def _time(train: Callable[[], torch.Tensor], device: torch.device) -> tuple[float, float]:
    """Return the median seconds of a batch, and the last one's loss."""
    seconds = []
    for _ in range(_UNTIMED_BATCHES + _TIMED_BATCHES):
        began = time.perf_counter()
        loss = float(train())
        if done := mark(device):
            done.synchronize()
        seconds.append(time.perf_counter() - began)
    if not math.isfinite(loss):
        raise CheckFailed("the loss is not finite")
    return median(seconds[_UNTIMED_BATCHES:]), loss
