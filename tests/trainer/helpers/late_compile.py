"""`train`, while another thread is held inside a compile from step 2 to step 7.

    python -m tests.trainer.helpers.late_compile FOLDER ARGUMENTS...

Each run below is a forked process, since the patch cannot be undone, and writes to FOLDER/NAME.
"""

import itertools
import os
import sys
import threading

import torch
import transformers.models.llama.modeling_llama  # noqa: F401 - once, for all the forks
from torch import fx

from tests.trainer.fx_patch.scenarios import Paused, X
from tests.trainer.helpers import tuned_cpu
from trainer import cli, fx_patch
from trainer.data import packing
from trainer.training import pipeline

RUNS = ["quiet", "late", "late-unpatched", "quiet-global-draws", "late-global-draws"]
RUNS += ["quiet-tuned", "late-tuned", "late-unpatched-tuned"]


def compile_late():
    held, step, numbers = Paused(), pipeline.Pipeline.step, itertools.count(1)

    def backend(graph, _inputs):
        fx.symbolic_trace(held)
        return graph.forward

    late = threading.Thread(target=torch.compile(lambda x: x.sin(), backend=backend), args=(X,))

    def interrupted(self):
        if (number := next(numbers)) == 2:
            late.start()
            assert held.inside.wait(60)
        elif number == 8:
            held.go.set()
            late.join()
        return step(self)

    pipeline.Pipeline.step = interrupted


def run(name, folder, arguments):
    if "late" in name:
        compile_late()
    if "unpatched" in name:
        fx_patch.install = lambda: None
    if "tuned" in name:
        tuned_cpu.use()
    if "global-draws" in name:
        torch.manual_seed(0)
        packing.generator = lambda *_: torch.default_generator
    return cli.main([*arguments, f"--output={folder}/{name}"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.compile(lambda x: x.cos(), backend="eager")(X)
    for name in RUNS:
        if (child := os.fork()) == 0:
            try:
                os._exit(run(name, sys.argv[1], sys.argv[2:]))
            except BaseException:  # noqa: BLE001 - or the held thread would keep the fork alive
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        os.waitpid(child, 0)
