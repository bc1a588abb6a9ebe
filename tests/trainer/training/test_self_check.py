"""A broken tuned part is named and replaced, and a broken route is staged or refused."""

from dataclasses import replace

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers import tuned_cpu
from trainer import attention
from trainer.data.packing import Shape
from trainer.distributed.routes import Copy, Route
from trainer.loss import Weighting
from trainer.training import self_check
from trainer.training.plan import Plan
from trainer.tuned import cross_entropy, drafter, target
from trainer.tuned.parts import Part, Tuning
from trainer.utils.errors import TrainerError

GPUS = [torch.device("cuda", n) for n in range(3)]
PLAN = Plan([tiny.CPU], [tiny.CPU], torch.bfloat16, Shape(40, 40, 8), 1, Weighting())
COMPILED = {Part.TARGET_LAYERS, Part.DRAFTER_LAYERS, Part.CROSS_ENTROPY}


def forgetting_documents(monkeypatch):
    locate = target.locate_documents
    wrong = lambda lengths, device: locate([sum(lengths)], device)  # noqa: E731
    monkeypatch.setattr("trainer.target.hidden_states.locate_documents", wrong)


def overwriting_gradients(monkeypatch):
    add = drafter._add_product
    monkeypatch.setattr(drafter, "_add_product", lambda total, *x: add(total.zero_(), *x))


def losing_the_input_gradient(monkeypatch):
    run = drafter._run_layer
    monkeypatch.setattr(
        drafter, "_run_layer", lambda f, at, x, *rest: run(f, at, x.detach(), *rest) + 0 * x
    )


def guessing_wrong(monkeypatch):
    right = cross_entropy._cross_entropy

    def wrong(logits, labels):
        losses, _, slopes = right(logits, labels)
        return losses, logits.argmin(1), slopes

    monkeypatch.setattr(cross_entropy, "_cross_entropy", wrong)


def no_compiler(graph, _inputs):
    raise RuntimeError("Failed to find C compiler\nand a second line")


def miscompiling(graph, _inputs):
    for node in graph.graph.nodes:
        if node.target is torch.nn.functional.silu:
            node.target = torch.nn.functional.relu
    graph.recompile()
    return graph.forward


@pytest.fixture
def check(llama):
    def run(backend="eager", parts=tuned_cpu.CPU_PARTS, folder=llama, **settings):
        torch.compiler.reset()
        loaded, model = tiny.target_and_drafter(folder, PLAN.dtype, **settings)
        plan = replace(PLAN, tuning=Tuning(frozenset(parts), backend=backend))
        batch = tiny.batch_of(tiny.documents())
        return self_check.self_check(loaded.model, model.config, batch, plan).tuning

    return run


@pytest.mark.parametrize(
    ("fault", "backend", "dropped", "words"),
    [
        (None, "eager", set(), "using 5 tuned parts, at most "),
        (
            forgetting_documents,
            "eager",
            {Part.TARGET_ATTENTION, Part.TARGET_LAYERS},
            "the target's flash attention, which on cpu missed the hidden states by",
        ),
        (overwriting_gradients, "eager", {Part.CAST_WEIGHTS}, "missed the gradient of fc.weight"),
        (losing_the_input_gradient, "eager", {Part.DRAFTER_LAYERS}, "missed the gradient of"),
        (guessing_wrong, "eager", {Part.CROSS_ENTROPY}, "missed the correct drafts"),
        (None, miscompiling, COMPILED - {Part.CROSS_ENTROPY}, "the drafter's compiled layers"),
        (None, no_compiler, COMPILED, "RuntimeError: Failed to find C compiler\n"),
    ],
)
def test_only_the_broken_parts_give_way(check, monkeypatch, capsys, fault, backend, dropped, words):
    if fault:
        fault(monkeypatch)
    tuning = check(backend)
    assert (tuned_cpu.CPU_PARTS - tuning.parts, tuning.flex) == (dropped, True)
    said = capsys.readouterr().err
    assert words in said
    assert ("warning: using slower reference code" in said) == bool(dropped)


@pytest.mark.parametrize("fault", [None, forgetting_documents])
def test_a_target_with_experts_compiles_no_layer_and_its_attention_is_still_checked(
    check, tmp_path, monkeypatch, fault
):
    if fault:
        fault(monkeypatch)
    parts = {Part.TARGET_ATTENTION, Part.TARGET_LAYERS}
    tuning = check(parts=parts, folder=tiny.make_target(tmp_path, "qwen3_moe"))
    assert tuning.parts == (set() if fault else {Part.TARGET_ATTENTION})


def with_the_worst_candidates(monkeypatch):
    score = cross_entropy.FusedHead.score

    def wrong(head, hidden, labels, gradient, candidates):
        score(head, -hidden, labels, None, candidates)
        return score(head, hidden, labels, gradient)

    monkeypatch.setattr(cross_entropy.FusedHead, "score", wrong)


def without_the_selectors_gradient(monkeypatch):
    add = drafter._add_product
    wrong = lambda total, *x: len(total) == 256 or add(total, *x)  # noqa: E731
    monkeypatch.setattr(drafter, "_add_product", wrong)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (with_the_worst_candidates, "missed the candidates"),
        (without_the_selectors_gradient, "missed the gradient of candidate_selector.hidden_proj"),
    ],
)
def test_a_fault_in_dflash2s_own_work_is_found(check, monkeypatch, capsys, fault, words):
    fault(monkeypatch)
    parts = {Part.CAST_WEIGHTS, Part.CROSS_ENTROPY}
    assert len(check(parts=parts, method="dflash2", sliding_window=9).parts) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "changes", "option", "wrong", "layer"),
    [
        ("gpt_oss", {}, "s_aux", None, 0),
        ("gemma3", {}, "scaling", 16**-0.5, 0),
        ("gemma3", {}, "sliding_window", 4, 1),
        ("mistral", {"sliding_window": 36}, "sliding_window", None, 0),
    ],
)
def test_a_wrong_sink_scale_or_window_is_seen(
    check, tmp_path, monkeypatch, capsys, family, changes, option, wrong, layer
):
    folder, parts = tiny.make_target(tmp_path, family, **changes), {Part.TARGET_ATTENTION}
    assert check(parts=parts, folder=folder).parts == parts
    right = target.attention_interface
    monkeypatch.setattr(
        target, "attention_interface", lambda *x, **options: right(*x, **options | {option: wrong})
    )
    assert not check(parts=parts, folder=folder).parts
    assert f"missed the attention of layer {layer} by" in capsys.readouterr().err


def test_a_softcap_gets_the_reference_and_would_be_seen_if_it_were_dropped(
    check, tmp_path, monkeypatch, capsys
):
    folder, parts = (
        tiny.make_target(tmp_path, "gemma2", query_pre_attn_scalar=16),
        {Part.TARGET_ATTENTION},
    )
    assert not check(parts=parts, folder=folder).parts
    assert "cannot cap this target's scores" in capsys.readouterr().err
    right = target.attention_interface
    monkeypatch.setattr(target, "attention_interface", lambda *x, softcap, **o: right(*x, **o))
    assert not check(parts=parts, folder=folder).parts
    assert "missed the attention of layer 0 by" in capsys.readouterr().err


def test_flex_gives_way_to_sdpa_if_it_is_the_cause(check, monkeypatch, capsys):
    def blind(layout):
        return attention.dense(replace(layout, starts=layout.anchors))

    monkeypatch.setattr("trainer.training.replica.dense", blind)
    monkeypatch.setattr("trainer.loss.attention", blind)
    tuning = check(parts=[Part.DRAFTER_LAYERS])
    assert (tuning.parts, tuning.flex) == (set(), False)
    assert "in place of flex attention" in capsys.readouterr().err


def test_running_out_of_memory_is_no_reason_to_use_the_reference(check, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(drafter, "_add_product", full)
    with pytest.raises(torch.OutOfMemoryError):
        check(parts=[Part.CAST_WEIGHTS])


def test_a_run_whose_parts_gave_way_equals_the_reference(job, tmp_path, monkeypatch):
    assert job.run(output=tmp_path / "off") == 0
    torch.compiler.reset()
    tuned_cpu.use(backend=no_compiler, replace=monkeypatch.setattr)
    forgetting_documents(monkeypatch)
    overwriting_gradients(monkeypatch)
    assert job.run() == 0
    assert job.weights() == job.weights(tmp_path / "off")


@pytest.mark.parametrize("lost", [slice(0), slice(None), slice(-1, None)])
def test_a_test_pattern_shows_any_word_that_is_lost(monkeypatch, lost):
    def start(_route, tensor):
        arrived = tensor.clone()
        arrived[lost] = 0
        return Copy(arrived)

    monkeypatch.setattr(Route, "start", start)
    assert Route(tiny.CPU, tiny.CPU).delivers() == (lost == slice(0))


def test_every_route_is_tested_and_a_broken_one_is_staged_or_refused(monkeypatch, capsys):
    plan = replace(PLAN, target_devices=[tiny.CPU, *GPUS[:2]], drafter_devices=GPUS[1:])
    broken, tested = {(0, 2, False), (2, 1, False)}, []

    class Fake:
        def __init__(self, source, destination, staged=False):
            tested.append((source.index, destination.index, staged))

        def delivers(self):
            return tested[-1] not in broken

    monkeypatch.setattr("trainer.distributed.routes.Route", Fake)
    staged = self_check.self_check(None, None, None, plan).staged_routes
    assert staged == {(GPUS[0], GPUS[2]), (GPUS[2], GPUS[1])}
    assert [route[:2] for route in tested if not route[2]] == [(0, 1), (0, 2), (1, 2), (2, 1)]
    assert "so 2 of 4 routes go through the host's memory" in capsys.readouterr().err
    broken.add((2, 1, True))
    with pytest.raises(TrainerError, match="from cuda:2 to cuda:1 arrives wrong, both directly"):
        self_check.check_routes(plan.gpu_pairs)
