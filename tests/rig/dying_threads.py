"""Once the file `go` appears, two threads die of torch's FX error, and a third of a lack of memory.

They die at the same moment, and the process lives on. With no GPU, the third raises torch's own
error class with the allocator's words.
"""

import threading
import time
from pathlib import Path

import torch

compiled = torch.compile(lambda x: x + 1, backend="eager")
compiled(torch.zeros(1))
tracing, together = threading.Event(), threading.Barrier(3)


def drafter():
    tracing.wait()
    try:
        compiled(torch.zeros(1))
    finally:
        together.wait()


def target():
    together.wait()
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def traced(x):
    """While this thread traces, torch refuses compiled code in every thread."""
    tracing.set()
    time.sleep(600)
    return x


for name, work in (("drafter-1", drafter), ("drafter-2", drafter), ("target-2", target)):
    threading.Thread(target=work, name=name).start()
print("ready")
while not Path("go").exists():
    time.sleep(0.01)
torch.fx.symbolic_trace(traced)
