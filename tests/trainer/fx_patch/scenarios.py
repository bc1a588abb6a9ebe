"""Races between an FX trace and another thread, each made certain with events.

    python -m tests.trainer.fx_patch.scenarios

prints, for each scenario, its outcome with the patch and without. The patch cannot be undone and
some races damage torch for good, so each outcome comes from a forked process of its own.
"""

import json
import math
import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch._dynamo
from torch import fx, nn
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from trainer import fx_patch

X = torch.arange(3.0)
PRISTINE = (nn.Module.__call__, nn.Module.__getattr__, math.sqrt)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Backend:
    """Counts compiles, and calls of the compiled code."""

    def __init__(self):
        self.compiles = self.calls = 0

    def __call__(self, graph, _inputs):
        self.compiles += 1

        def run(*args):
            self.calls += 1
            return graph.forward(*args)

        return run


class Paused(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.ones(3))
        self.inside, self.go = threading.Event(), threading.Event()

    def forward(self, x):
        x = self.first(x)
        self.inside.set()
        assert self.go.wait(60)
        return self.second(x) * self.scale / math.sqrt(x.shape[0])


@contextmanager
def trace_under_way(tracer=fx.symbolic_trace):
    """Hold another thread inside a trace. Yields a function that lets it end, for its graph."""
    module = Paused()

    def finish():
        module.go.set()
        return traced.result()

    with ThreadPoolExecutor(1) as pool:
        traced = pool.submit(tracer, module)
        assert module.inside.wait(60)
        try:
            yield finish
        finally:
            finish()


def check_graph(traced):
    nodes = [
        (node.op, getattr(node.target, "__name__", node.target)) for node in traced.graph.nodes
    ]
    assert [target for op, target in nodes if op == "call_module"] == ["first", "second"], nodes
    assert {("get_attr", "scale"), ("call_function", "sqrt")} <= set(nodes), nodes


def check_warm_call(function, backend, tracer=fx.symbolic_trace):
    expected = function(X)
    compiles, calls = backend.compiles, backend.calls
    with trace_under_way(tracer):
        assert torch.equal(function(X), expected)
    assert (backend.compiles, backend.calls) == (compiles, 2 * calls)
    assert calls > 0


@scenario
def function_compiled_before_install(install):
    function = torch.compile(lambda x: x.sin(), backend=(backend := Backend()))
    install()
    check_warm_call(function, backend)


@scenario
def function_compiled_after_install(install):
    install()
    check_warm_call(torch.compile(lambda x: x.sin(), backend=(backend := Backend())), backend)


@scenario
def function_beside_make_fx(install):
    install()
    function = torch.compile(lambda x: x.sin(), backend=(backend := Backend()))
    check_warm_call(function, backend, lambda module: make_fx(module)(X))


@scenario
def compiled_module_with_a_graph_break(install):
    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x).sin()
            torch._dynamo.graph_break()
            return x.cos()

    install()
    module = nn.Sequential(nn.Linear(3, 3), Broken(3, 3))
    check_warm_call(torch.compile(module, backend=(backend := Backend())), backend)


@scenario
def eager_module(install):
    install()
    module = nn.Sequential(nn.Linear(3, 3))
    expected = module(X)
    with trace_under_way() as finish:
        assert torch.equal(module(X), expected)
        check_graph(finish())


@scenario
def parameter_of_the_traced_module(install):
    install()
    seen = []

    def tracer(module):
        seen.append(module)
        return fx.symbolic_trace(module)

    with trace_under_way(tracer):
        assert isinstance(seen[0].scale, nn.Parameter)


@scenario
def compile_beside_a_trace(install):
    install()
    module = nn.Sequential(nn.Linear(3, 3))
    expected = module(X)
    with trace_under_way() as finish:

        def backend(graph, _inputs):
            # The trace goes on, and needs its patches, while this thread is compiling.
            check_graph(finish())
            return graph.forward

        function = torch.compile(lambda x: module(x), backend=backend)
        assert torch.equal(function(X), expected)
    assert torch.equal(function(X), expected)
    assert (nn.Module.__call__, nn.Module.__getattr__, math.sqrt) == PRISTINE


@scenario
def overlapping_traces(install):
    install()
    with trace_under_way() as finish_older, trace_under_way() as finish_newer:
        check_graph(finish_older())
        check_graph(finish_newer())
    assert (nn.Module.__call__, nn.Module.__getattr__, math.sqrt) == PRISTINE


@scenario
def a_call_leaves_the_graphs_in_their_order(install):
    def double(x):
        return 2 * x

    def order():
        return [
            entry.code for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(double)
        ]

    install()
    compiled = torch.compile(double, backend="eager", dynamic=False)
    for size in (2, 3):
        compiled(torch.ones(size))
    before = order()
    compiled(torch.ones(2))
    assert len(before) == 2
    assert order() == before


@scenario
def guard_survives_the_end_of_another_trace(install):
    install()
    function = torch.compile(lambda x: x.sin(), backend=Backend())
    function(X)
    with trace_under_way() as finish:

        def traced(x):
            finish()
            return function(x)

        check_refused(traced)


def check_refused(function):
    message = "no exception"
    try:
        fx.symbolic_trace(function)
    except RuntimeError as error:
        message = str(error)
    assert "symbolically trace a dynamo-optimized function" in message, message


@scenario
def own_trace_still_raises(install):
    install()
    function = torch.compile(lambda x: x.sin(), backend=Backend())
    check_refused(lambda x: function(x))
    assert torch.equal(function(X), X.sin())


@scenario
def nested_traces(install):
    class Outer(Paused):
        def forward(self, x):
            inner = Paused()
            inner.go.set()
            check_graph(fx.symbolic_trace(inner))
            return super().forward(x)

    install()
    module = Outer()
    module.go.set()
    traced = fx.symbolic_trace(module)
    check_graph(traced)
    assert torch.equal(traced(X), module(X))
    assert (nn.Module.__call__, nn.Module.__getattr__, math.sqrt) == PRISTINE


@scenario
def higher_order_operator_in_a_trace(install):
    install()
    traced = make_fx(lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)))(X)
    assert torch.equal(traced(-X), -X - 1)


@scenario
def only_the_compiling_thread_is_compiling(install):
    install()
    elsewhere = []

    def backend(graph, _inputs):
        with ThreadPoolExecutor(1) as pool:
            elsewhere.append(pool.submit(torch.compiler.is_compiling).result())
        return graph.forward

    torch.compile(lambda x: x.sin(), backend=backend)(X)
    assert elsewhere == [False]


def branch(x):
    return x + 1 if torch.compiler.is_compiling() else x - 1


@scenario
def code_that_asks_if_it_is_compiled(install):
    class Branch(nn.Module):
        def forward(self, x):
            return branch(x)

    install()
    assert torch.equal(torch.compile(branch, backend="eager")(X), X + 1)
    assert torch.equal(torch.export.export(Branch(), (X,)).module()(X), X + 1)
    assert torch.equal(torch.jit.script(branch)(X), X - 1)
    assert torch.equal(branch(X), X - 1)


def patched_parts():
    parts = _symbolic_trace
    return parts.Tracer.trace, parts.is_fx_symbolic_tracing.__code__, parts._new_patcher


@scenario
def patches_once_and_only_what_leaks(install):
    shared_flag = hasattr(_symbolic_trace, "_is_fx_tracing_flag")
    before = patched_parts()
    install()
    once = patched_parts()
    assert [a is not b for a, b in zip(before, once, strict=True)] == [*[shared_flag] * 2, True]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        install()
    assert patched_parts() == once


@scenario
def unknown_internals_are_named(install):
    vars(_symbolic_trace).pop("_is_fx_tracing_tls", None)
    _symbolic_trace.is_fx_symbolic_tracing = lambda: False
    _symbolic_trace._new_patcher = lambda: None
    torch.compiler.is_compiling = lambda: False
    before = patched_parts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        install()
    text = " ".join(str(warning.message) for warning in caught)
    for part in ("tracing flag", "compiling flag", "patcher"):
        assert f"FX {part} of torch {torch.__version__}" in text
    assert patched_parts() == before


def outcome(name, patched):
    try:
        SCENARIOS[name](fx_patch.install if patched else lambda: None)
    except Exception as error:  # noqa: BLE001 - the failure is the result
        return f"{type(error).__name__}: {error}"
    return "ok"


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The first compile imports a great deal, which the forks then inherit.
    torch.compile(lambda x: x.cos(), backend="eager")(X)
    cases = [(name, patched) for name in SCENARIOS for patched in (True, False)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = iter(pool.starmap(outcome, cases, chunksize=1))
    print(json.dumps({n: {"with": next(results), "without": next(results)} for n in SCENARIOS}))
