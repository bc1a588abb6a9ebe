"""Copies between devices."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.gpu_check.check import Setup, Skipped
from benchmarks.gpu_check.training import checked, plan_for, trace
from trainer.distributed.routes import check_routes


def _require_two(setup: Setup) -> None:
    if len(setup.devices) < 2:
        raise Skipped("it needs two GPUs")


def routes_deliver(setup: Setup) -> Iterator[str]:
    _require_two(setup)
    plan = plan_for(setup.small, setup.devices, setup.devices)
    staged = check_routes(plan.gpu_pairs)
    yield f"{len(plan.gpu_pairs) - len(staged)} of {len(plan.gpu_pairs)} routes deliver directly"
    if staged:
        pairs = sorted(f"{source} to {destination}" for source, destination in staged)
        yield f"these deliver only through the host's memory: {', '.join(pairs)}"


def two_gpus_follow_one(setup: Setup) -> Iterator[str]:
    """Hidden states, gradients and weights all cross in both directions."""
    _require_two(setup)
    first, second = setup.devices[:2]
    both = checked(setup.small, plan_for(setup.small, [second, first], [first, second]))
    alone = both.drafter_devices[:1]
    one = trace(setup, replace(both, target_devices=alone, drafter_devices=alone))
    yield trace(setup, both).beside(one, "two GPUs beside one", same_kernels=True)
    staged = replace(both, staged_routes=frozenset(both.gpu_pairs))
    yield trace(setup, staged).beside(one, "through the host's memory", same_kernels=True)


def hidden_states_cross_to_the_cpu(setup: Setup) -> Iterator[str]:
    """In fp32, where the CPU and the GPU agree closely."""
    gpu = setup.devices[0]
    exact = trace(setup, plan_for(setup.small, ["cpu"], dtype="float32"))
    for target, drafter in ((gpu, "cpu"), ("cpu", gpu)):
        split = trace(setup, plan_for(setup.small, [target], [drafter], dtype="float32"))
        yield split.beside(exact, f"from {target} to {drafter}", same_kernels=True)
