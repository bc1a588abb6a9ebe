"""The CUDA path up to Inductor, on a CPU: Dynamo and AOTAutograd are real, the kernels unfused."""

import threading

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import flex_attention

from trainer import attention, loss


def use_flex(replace=setattr):
    """Returns a list that gains (direction, thread) for each compile."""
    compiles = []

    def compiler(direction):
        def record(graph, _inputs):
            compiles.append((direction, threading.current_thread().name))
            return make_boxed_func(graph.forward)

        return record

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    compiled = torch.compile(flex_attention.flex_attention, backend=backend, dynamic=False)
    replace(attention, "_compiled_flex", lambda: compiled)
    replace(loss, "attention", attention.flex)
    # This refuses a backward on the CPU, for which Inductor has no kernel.
    replace(flex_attention, "_validate_device", lambda *_: None)
    return compiles
