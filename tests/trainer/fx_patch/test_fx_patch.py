import json
import subprocess
import sys

import pytest
import torch
from torch.fx import _symbolic_trace

from tests.trainer.tiny import ROOT

FLAG_IS_SHARED = hasattr(_symbolic_trace, "_is_fx_tracing_flag")
# In torch 2.11 only torch.export does.
A_COMPILE_RAISES_THE_FLAG = hasattr(torch.compiler, "_compile_session_context")


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-m", "tests.trainer.fx_patch.scenarios"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "name",
    [
        "function_compiled_before_install",
        "function_compiled_after_install",
        "function_beside_make_fx",
    ],
)
def test_compiled_code_runs_while_another_thread_traces(outcomes, name):
    assert outcomes[name]["with"] == "ok"
    assert ("using FX to symbolically trace" in outcomes[name]["without"]) == FLAG_IS_SHARED


@pytest.mark.parametrize(
    "name",
    [
        "eager_module",
        "parameter_of_the_traced_module",
        "compiled_module_with_a_graph_break",
        "compile_beside_a_trace",
        "overlapping_traces",
        "a_call_leaves_the_graphs_in_their_order",
        "guard_survives_the_end_of_another_trace",
        "patches_once_and_only_what_leaks",
        "unknown_internals_are_named",
    ],
)
def test_holds_only_with_the_patch(outcomes, name):
    assert outcomes[name]["with"] == "ok"
    assert outcomes[name]["without"] != "ok"


def test_only_the_compiling_thread_is_compiling(outcomes):
    outcome = outcomes["only_the_compiling_thread_is_compiling"]
    assert outcome["with"] == "ok"
    assert (outcome["without"] != "ok") == A_COMPILE_RAISES_THE_FLAG


@pytest.mark.parametrize(
    "name",
    [
        "own_trace_still_raises",
        "nested_traces",
        "higher_order_operator_in_a_trace",
        "code_that_asks_if_it_is_compiled",
    ],
)
def test_one_thread_behaves_as_before(outcomes, name):
    assert outcomes[name] == {"with": "ok", "without": "ok"}


def test_imports_torch_alone():
    code = "import sys, trainer.fx_patch as p; p.install(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {m.split(".")[1] for m in modules if m.startswith("trainer.")} == {"fx_patch", "moved"}
    assert not {"transformers", "safetensors", "dflashctl"} & set(modules)
