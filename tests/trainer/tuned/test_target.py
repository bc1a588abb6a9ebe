"""The target with packed attention and compiled layers, against transformers' own attention."""

import pytest
import torch

from tests.trainer import tiny
from tests.trainer.helpers.tuned_cpu import CPU_PARTS
from trainer.target.hidden_states import Taps
from trainer.tuned.parts import Tuning

WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
# Padded, without padding, and with a different count of documents each.
BATCHES = [["...xxxxx..xxx", "xxxxxx", "..xxxxxxxxxxx"], ["x" * 40], ["xx"] * 19]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", WINDOW),
        *((x, {}) for x in ("llama", "qwen3_moe", "qwen3_next", "phi3", "gemma3", "gpt_oss")),
    ],
)
def test_the_taps_equal_the_references_and_a_new_batch_compiles_nothing(tmp_path, family, changes):
    torch.compiler.reset()
    target, _ = tiny.target_and_drafter(tiny.make_target(tmp_path, family, **changes))
    tuned = Taps(target.model, (1, 4), tiny.CPU, Tuning(CPU_PARTS, backend="eager"))
    plain = Taps(target.model, (1, 4), tiny.CPU)
    for number, marks in enumerate(BATCHES):
        batch = tiny.batch_of(tiny.documents(*marks))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(tuned(batch), plain(batch), rtol=1e-4, atol=1e-4)
    assert target.model.config._attn_implementation in ("sdpa", "eager")


@pytest.mark.parametrize(
    ("family", "graphs"), [("qwen3", 1), ("qwen3_5_text", 1), ("qwen3_moe", 0)]
)
def test_the_layers_of_fixed_shape_share_one_whole_graph(tmp_path, family, graphs):
    compiled = []

    def backend(graph, _inputs):
        compiled.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    target, _ = tiny.target_and_drafter(tiny.make_target(tmp_path, family))
    Taps(target.model, (4,), tiny.CPU, Tuning(CPU_PARTS, backend=backend))(
        tiny.batch_of(tiny.documents())
    )
    assert ["packed_attention" in code and "silu" in code for code in compiled] == [True] * graphs
