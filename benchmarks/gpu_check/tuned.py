"""The tuned path beside the reference: part by part, and in whole steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import transformers

from benchmarks.gpu_check.check import CheckFailed, Setup, Size, Skipped
from benchmarks.gpu_check.training import (
    Trace,
    drafter_config,
    own_batches,
    plan_for,
    target_config,
    trace,
)
from trainer import fx_patch
from trainer.model import Drafter
from trainer.target.random_model import random_model, shrunk
from trainer.training.plan import Plan
from trainer.training.self_check import check_parts
from trainer.tuned.parts import DRAFTER_PARTS, GRAPHS, TARGET_PARTS, Tuning
from trainer.utils.seeds import generator

# Between them: windows, sinks, experts, a recurrent state, and heads of 64, 96, 128 and 256.
_FAMILIES = "mistral", "phi3", "gemma3_text", "gpt_oss", "qwen3_moe", "qwen3_5_text"


def tuned_plan(size: Size, devices: tuple[str, ...], **settings: Any) -> Plan:
    plan = plan_for(size, devices[:1], **settings)
    if not plan.tuning.parts:
        raise Skipped("the tuned path needs an Ampere or later GPU")
    return plan


def _findings(size: Size, plan: Plan, target: Any = None) -> Iterator[str]:
    fx_patch.install()
    # The target's parts are checked one layer deep.
    target = target or target_config(size, depth=1)
    model = random_model(target, plan.dtype, plan.target_devices[0])
    config = drafter_config(size)
    narrow = replace(config, num_hidden_layers=0, target_layer_ids=(0,))
    batch = next(own_batches(Drafter(narrow, generator(0, "weights")), plan))
    _, findings = check_parts(model, config, batch, plan)
    for finding in findings:
        outcome = finding.fault or f"{finding.gap:.1e} from the reference"
        yield f"{finding.part} on {finding.device}: {outcome}"
    if lost := [finding.part for finding in findings if finding.fault]:
        raise CheckFailed(f"training would use the reference in place of {', '.join(lost)}")


def _repeats(setup: Setup, plan: Plan, first: Trace) -> str:
    if not trace(setup, plan).equals(first):
        raise CheckFailed("the same tuned run gave other bits the second time")
    return f"a repeat of the {setup.steps} tuned steps gave the same bits"


def parts_match_the_reference(setup: Setup) -> Iterator[str]:
    yield from _findings(setup.full, tuned_plan(setup.full, setup.devices))


def steps_follow_the_reference(setup: Setup) -> Iterator[str]:
    """No part falls back here, so one that cannot compile leaves its whole traceback."""
    plan = tuned_plan(setup.small, setup.devices)
    exact = trace(setup, plan_for(setup.small, ["cpu"], dtype="float32", fast="off"))
    reference = trace(setup, replace(plan, tuning=Tuning()))
    yield reference.beside(exact, "--fast off beside fp32 on the CPU", same_kernels=False)
    tuned = trace(setup, plan)
    yield tuned.beside(exact, "tuned beside fp32 on the CPU", same_kernels=False)
    yield tuned.beside(reference, "tuned beside --fast off", same_kernels=False)
    yield _repeats(setup, plan, tuned)


def dflash2_and_a_window_match_the_reference(setup: Setup) -> Iterator[str]:
    """The window is shorter than most documents, so that it hides some of their context."""
    settings = setup.small.settings
    settings = replace(settings, method="dflash2", sliding_window=4 * settings.block_size)
    setup = replace(setup, small=replace(setup.small, settings=settings))
    plan = tuned_plan(setup.small, setup.devices)
    plan = replace(plan, tuning=plan.tuning.without(*TARGET_PARTS))
    yield from _findings(setup.small, plan)
    yield _repeats(setup, plan, trace(setup, plan))


def other_families_match_the_reference(setup: Setup) -> Iterator[str]:
    """The target's parts alone, on transformers' own config of each family, shrunk."""
    plan, failed = tuned_plan(setup.small, setup.devices), []
    plan = replace(plan, tuning=plan.tuning.without(*DRAFTER_PARTS))
    for family in _FAMILIES:
        target = shrunk(transformers.AutoConfig.for_model(family))
        try:
            yield from (f"{family}: {line}" for line in _findings(setup.small, plan, target))
        except CheckFailed:
            failed.append(family)
    if failed:
        raise CheckFailed(f"training would use reference code for {', '.join(failed)}")


def the_graph_changes_nothing(setup: Setup) -> Iterator[str]:
    """Two target threads share a graph, and two drafter threads have one each."""
    plan = tuned_plan(setup.small, setup.devices, cuda_graphs=True)
    if not plan.tuning.parts & GRAPHS:
        raise Skipped("a CUDA graph needs a GPU")
    plan = replace(
        plan, target_devices=plan.target_devices * 2, drafter_devices=plan.drafter_devices * 2
    )
    yield from _findings(setup.small, plan)
    plain = trace(setup, replace(plan, tuning=plan.tuning.without(*GRAPHS)))
    yield trace(setup, plan).beside(plain, "with graphs beside without", same_kernels=True)
